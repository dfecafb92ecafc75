"""Each loss term's share of the gradient at the generator's output, with the real networks.

    python -m bench.shares PHOTOS [--checkpoint RUN/checkpoint.safetensors] [--set size=256 ...]

A share is the norm of a weighted term's gradient, over the sum of all such norms.
"""

import argparse
import collections
import itertools
from pathlib import Path

import torch
from torch import Tensor

from bench.script import run_script
from bench.speed.case import DEVICE
from uffc_fast.data.batches import Batch
from uffc_fast.losses import adversarial
from uffc_fast.settings import parse_assignments
from uffc_fast.training.config import resolve
from uffc_fast.training.feed import Feed
from uffc_fast.training.tasks import networks
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.networks import Networks
from uffc_fast.weights import tensors
from uffc_fast.weights.models import discriminator_from, generator_from


def _terms(task: Inpainting, output: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Every unweighted term of the generator's loss."""
    image_terms = task.image_terms(task.heaviest_phase())
    terms = {name: term(output, batch) for name, term in image_terms.items()}
    assert task.discriminator is not None
    logits, features = task.discriminator(output)
    _, real_features = task.discriminator(batch.image)
    squared = task.config.loss.feature_distance == "squared"
    terms["adversarial"] = adversarial.generator_loss(logits)
    terms["feature_matching"] = adversarial.feature_matching(features, real_features, squared)
    return terms


def _gradient_norms(task: Inpainting, batch: Batch) -> dict[str, float]:
    """The norm of each weighted term's gradient at the generator's output."""
    with task.autocast():
        with torch.no_grad():
            output = task.model.predict(batch.image, batch.mask)
        output.requires_grad_()
        terms = _terms(task, output, batch)
    norms = {}
    for name, term in terms.items():
        weighted = term * getattr(task.config.loss, name)
        (grad,) = torch.autograd.grad(weighted, output, retain_graph=True)
        norms[name] = float(grad.norm())
    return norms


def main() -> None:
    """Print each term's weight, norm and share, for the process's arguments."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()

    given = resolve.requested(None, None, {"batch": 2} | parse_assignments(args.set))
    config = resolve.from_scratch(given)
    start = None
    if args.checkpoint:
        state, header = tensors.read(args.checkpoint)
        start = Networks(
            generator=generator_from(state, header, args.checkpoint),
            discriminator=discriminator_from(state, args.checkpoint),
        )
        config = resolve.fine_tuning(given, start.generator.config, has_discriminator=True)
    task = Inpainting(config, DEVICE, networks.build(config, start))
    feed = Feed(args.photos, Path("results"), config)

    norms: dict[str, float] = collections.defaultdict(float)
    for batch in itertools.islice(feed.training(0, DEVICE), args.batches):
        for name, norm in _gradient_norms(task, batch.to(DEVICE)).items():
            norms[name] += norm / args.batches
    for name, norm in norms.items():
        weight = getattr(config.loss, name)
        share = norm / sum(norms.values())
        print(f"{name:18} weight {weight:<6g} norm {norm:9.4f}  {share:6.1%}")


if __name__ == "__main__":
    run_script(main)
