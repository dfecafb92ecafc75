"""Fitting a run into a memory budget: predicting a step, and holding the allocator to it."""

from uffc_fast.training.memory.allocator import GIB
from uffc_fast.training.memory.planner import Planner, fastest_to_leanest, upper_bound
from uffc_fast.training.memory.stand_ins import stand_in_networks

__all__ = ["GIB", "Planner", "fastest_to_leanest", "stand_in_networks", "upper_bound"]
