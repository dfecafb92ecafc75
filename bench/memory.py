"""Real steps at high resolution beside `uffc plan`'s prediction.

    python -m bench.memory SIZE BATCH [--memory GIB] [--set precision=float16 backend=torch ...]

On the CPU the peak is the process's resident memory. On a GPU the allocator is capped at the
budget, less the context, as `uffc train --memory` does, so a wrong plan fails. The frozen networks
have random weights. The first step, with R1, makes the peak; the last is timed.
"""

import argparse
import json

import torch

from bench.case import DEVICE, GPU, HALF
from bench.measure import seconds
from bench.modules import photos
from uffc_fast import use_backend
from uffc_fast.data.batches import Batch
from uffc_fast.hardware import peak_memory
from uffc_fast.settings import parse_assignments
from uffc_fast.training import memory, planning, resolve
from uffc_fast.training.inpainting import Inpainting
from uffc_fast.training.stepper import Stepper


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int)
    parser.add_argument("batch", type=int)
    parser.add_argument("--memory", type=float, default=float("inf"))
    parser.add_argument("--steps", type=int, default=3 if GPU else 1)
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()
    given = {
        "size": args.size,
        "batch": args.batch,
        "precision": HALF,
        "loss.self_perceptual_start": 0,
    }
    config = resolve.from_scratch(
        resolve.requested(None, None, given | parse_assignments(args.set))
    )
    plan = planning.planner(config, config.precision).fit(args.memory * memory.GIB)
    memory.enforce(args.memory * memory.GIB, DEVICE)
    learner = Inpainting(config, DEVICE, planning.stand_ins(config))
    learner.savings = plan.savings
    stepper, batch = Stepper(learner), Batch(*photos(args.batch, args.size))
    with use_backend(config.backend):
        times = [seconds(lambda i=i: stepper(batch, i)) for i in range(args.steps)]  # type: ignore[misc]
    record = {
        "case": f"{config.preset}, {args.size} px x {args.batch}",
        "precision": config.precision,
        "back end": config.backend,
        "savings": plan.savings._asdict(),
        "predicted GiB": round(plan.total / memory.GIB, 2),
        "peak GiB": round((peak_memory(DEVICE) + GPU * memory.RUNTIME) / memory.GIB, 2),
        "seconds": round(times[-1], 3),
        "finite": bool(torch.as_tensor(learner.bad_steps == 0)),
    }
    print(json.dumps(record))


if __name__ == "__main__":
    main()
