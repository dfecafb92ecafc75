"""Run under torchrun by `support.two_ranks`: trains, and records what each rank saw."""

import json
import os
import sys
from pathlib import Path

import torch

import uffc_fast as uf
from uffc_fast.training.optimiser import Optimiser
from uffc_fast.training.trainer import Trainer

photos, out = map(Path, sys.argv[1:])
seen, backward, adam_step = {}, Trainer.backward, Optimiser._adam_step


def record_batch(self, batch, phase):
    seen.setdefault("image", batch.image)
    seen.setdefault("mask", batch.mask)
    seen["final"] = self.optimiser.state()
    seen["passes in Python"] = seen.get("passes in Python", 0) + 1
    return backward(self, batch, phase)


def record_gradient(self, name):
    parameters = self.adams[name].param_groups[0]["params"]
    seen.setdefault(name, torch.cat([p.grad.flatten() for p in parameters]))
    adam_step(self, name)


def record_replay(self):
    seen["replays"] = seen.get("replays", 0) + 1
    replay(self)


Trainer.backward, Optimiser._adam_step = record_batch, record_gradient
replay, torch.cuda.CUDAGraph.replay = torch.cuda.CUDAGraph.replay, record_replay
settings = json.loads((out / "settings.json").read_text())
if settings["device"] != "cpu":
    os.environ["LOCAL_RANK"] = "0"
    torch.distributed.is_nccl_available = lambda: False
uf.train(photos, out / "run", **settings)
torch.save(seen, out / f"rank{os.environ['RANK']}.pt")
