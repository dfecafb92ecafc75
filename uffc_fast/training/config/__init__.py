"""A run's settings: what there are, the presets, and how a user's choices become one config."""

from uffc_fast.training.config.presets import preset
from uffc_fast.training.config.schema import TERMS, LossConfig, TrainConfig

__all__ = ["TERMS", "LossConfig", "TrainConfig", "preset"]
