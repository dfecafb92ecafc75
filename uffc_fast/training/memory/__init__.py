"""Fitting a run into a memory budget: predicting a step, and holding the allocator to it."""

from uffc_fast.training.memory.allocator import GIB
from uffc_fast.training.memory.planner import ceiling, ladder
from uffc_fast.training.memory.stand_ins import planner_for, stand_in_networks

__all__ = ["GIB", "ceiling", "ladder", "planner_for", "stand_in_networks"]
