"""What depends on the step: the rate, the warm-ups, and the start of a late loss.

A schedule that is None in the config follows `steps`. Configs and checkpoints keep it as None, so
it still follows when the run is resumed to another length.
"""

import math
from dataclasses import dataclass, replace

from uffc_fast.training.config.schema import TrainConfig

FINAL_RATE = 0.02  # of the peak, once the decay is over
_MAX_DISCRIMINATOR_WARMUP = 500


@dataclass(frozen=True)
class Scheduled(TrainConfig):
    """A config in which every schedule is a number."""

    warmup: int = 0
    decay_steps: int = 0
    discriminator_warmup: int = 0


def _set_or(setting: int | None, default: int) -> int:
    return default if setting is None else setting


def scheduled(config: TrainConfig) -> Scheduled:
    """`config`, with the schedules that follow its length worked out."""
    tenth = config.steps // 10
    discriminator_warmup = min(max(1, tenth), _MAX_DISCRIMINATOR_WARMUP, config.steps - 1)
    late_start = _set_or(config.loss.self_perceptual_start, config.steps // 2)
    return replace(
        Scheduled(**vars(config)),
        warmup=_set_or(config.warmup, min(tenth, config.max_warmup)),
        decay_steps=_set_or(config.decay_steps, config.steps),
        discriminator_warmup=_set_or(config.discriminator_warmup, discriminator_warmup),
        loss=replace(config.loss, self_perceptual_start=late_start),
    )


def rate_factor(config: TrainConfig, step: int) -> float:
    """The share of the peak rate at `step`, counted from 0: linear warm-up and cosine decay."""
    known = config if isinstance(config, Scheduled) else scheduled(config)
    warm = min(1.0, (step + 1) / (known.warmup + 1))
    done = min(1.0, step / known.decay_steps) if known.decay_steps else 0.0
    cosine = (1 + math.cos(math.pi * done)) / 2
    return warm * (FINAL_RATE + (1 - FINAL_RATE) * cosine)


def adaclip_share(config: Scheduled, step: int) -> float:
    """How much of AdaClip the units have at `step`. It grows only while the generator trains."""
    waited = config.discriminator_warmup if config.loss.needs_discriminator else 0
    grown = max(0, step - waited) / config.adaclip_warmup if config.adaclip_warmup else 1.0
    return min(1.0, config.model.adaclip_share + grown)


def length_warnings(config: TrainConfig) -> list[str]:
    """A sentence for each schedule that was set, and that does not suit the run's length."""
    found = []
    if config.decay_steps and config.decay_steps < config.steps:
        found.append(
            f"From step {config.decay_steps} on the rate stays at {FINAL_RATE:.0%} of its peak; "
            "decay_steps=null makes the decay as long as the run."
        )
    for name in ("warmup", "discriminator_warmup"):
        length = getattr(config, name)
        if length and length >= config.steps:
            found.append(f"The run ends inside {name}={length}; {name}=null follows its length.")
    return found
