"""Each loss term's share of the gradient at the generator's output, with the real networks.

    python -m bench.shares PHOTOS [--checkpoint RUN/checkpoint.safetensors] [--set size=256 ...]

A share is the norm of a weighted term's gradient, over the sum of all such norms.
"""

import argparse
import collections
from pathlib import Path

import torch

from bench.speed.case import DEVICE
from uffc_fast.losses import adversarial
from uffc_fast.settings import parse_assignments
from uffc_fast.training.config import resolve
from uffc_fast.training.feed import Feed
from uffc_fast.training.tasks import networks
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.networks import Networks
from uffc_fast.weights import tensors
from uffc_fast.weights.models import discriminator_from, generator_from


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()
    given = resolve.requested(None, None, {"batch": 2} | parse_assignments(args.set))
    config, start = resolve.from_scratch(given), None
    if args.checkpoint:
        state, header = tensors.read(args.checkpoint)
        start = Networks(
            generator_from(state, header, args.checkpoint),
            discriminator_from(state, args.checkpoint),
        )
        config = resolve.fine_tuning(given, start.generator.config, True)
    task = Inpainting(config, DEVICE, networks.build(config, start))
    feed = Feed(args.photos, Path("results"), config)
    critic, squared = task.discriminator, config.loss.feature_distance == "squared"
    assert critic is not None
    norms: dict[str, float] = collections.defaultdict(float)
    for _, stored in zip(range(args.batches), feed.training(0, DEVICE), strict=False):
        batch = stored.to(DEVICE)
        with task.autocast():
            with torch.no_grad():
                y = task.model.predict(batch.image, batch.mask).requires_grad_()
            terms = {
                name: term(y, batch)
                for name, term in task.image_terms(task.heaviest_phase()).items()
            }
            logits, features = critic(y)
            terms["adversarial"] = adversarial.generator_loss(logits)
            terms["feature_matching"] = adversarial.feature_matching(
                features, critic(batch.image)[1], squared
            )
        for name, term in terms.items():
            (grad,) = torch.autograd.grad(term * getattr(config.loss, name), y, retain_graph=True)
            norms[name] += float(grad.norm()) / args.batches
    for name, norm in norms.items():
        weight, share = getattr(config.loss, name), norm / sum(norms.values())
        print(f"{name:18} weight {weight:<6g} norm {norm:9.4f}  {share:6.1%}")


if __name__ == "__main__":
    main()
