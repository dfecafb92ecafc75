"""The settings in a checkpoint of format version 1.

That format holds each schedule as a number, whoever chose it. One that has the value which the
trainer of that format would have chosen is taken not to be the user's.
"""

from collections.abc import Mapping

from uffc_fast.settings import dotted, updated
from uffc_fast.training.config.schedule import scheduled
from uffc_fast.training.config.schema import TrainConfig


def _defaults(config: TrainConfig) -> list[dict[str, object]]:
    """For each schedule that is at such a value, the changes that make it follow the length."""
    tiny = config.preset in ("tiny", "tiny-lama")
    found: list[dict[str, object]] = []
    if config.warmup in ((50, 100) if tiny else (0, 100)):
        found.append({"warmup": None, "max_warmup": config.warmup})
    if tiny and config.decay_steps in (1200, max(1200, config.steps)):
        found.append({"decay_steps": None})
    if config.discriminator_warmup == max(1, min(500, config.steps // 10)):
        found.append({"discriminator_warmup": None})
    if config.loss.self_perceptual_start == config.steps // 2:
        found.append({"loss.self_perceptual_start": None})
    return found


def from_version_1(stored: Mapping[str, object], steps: int | None) -> dict[str, object]:
    """`stored` as dotted keys, for a run that is resumed to `steps`, or with None to its own end.

    At the same length every schedule keeps its number, so that the run stays exact.
    """
    settings = dotted(TrainConfig, stored)
    config = updated(TrainConfig(), settings)
    same_length = steps in (None, config.steps)
    for changes in _defaults(config):
        now = scheduled(updated(config, changes))
        written = scheduled(updated(config, {"max_warmup": now.max_warmup}))
        if now == written or not same_length:
            settings |= changes
    return settings
