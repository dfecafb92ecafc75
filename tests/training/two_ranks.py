"""Run under torchrun by `test_two_ranks`: trains, and records what each rank saw."""

import json
import os
import sys
from pathlib import Path

import torch

import uffc_fast as uf
from uffc_fast.training.inpainting import Inpainting

photos, out = map(Path, sys.argv[1:])
seen, gradients, descend = {}, Inpainting.gradients, Inpainting.descend


def record_batch(self, batch, phase):
    seen.setdefault("image", batch.image)
    seen.setdefault("mask", batch.mask)
    seen["final"] = self.state()
    return gradients(self, batch, phase)


def record_gradient(self, name):
    seen.setdefault(name, torch.cat([p.grad.flatten() for p in self.networks[name].parameters()]))
    descend(self, name)


Inpainting.gradients, Inpainting.descend = record_batch, record_gradient
uf.train(photos, out / "run", **json.loads((out / "settings.json").read_text()))
torch.save(seen, out / f"rank{os.environ['RANK']}.pt")
