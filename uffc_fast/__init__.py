"""Fourier-convolution inpainting (UFFC, LaMa, MAE-FAR) on fused kernels."""

import importlib
from typing import TYPE_CHECKING

from uffc_fast.errors import BackendError, InputError, TrainingError, UffcError

if TYPE_CHECKING:
    from uffc_fast.evaluation.evaluate import evaluate
    from uffc_fast.export.files import export
    from uffc_fast.inference.api import inpaint
    from uffc_fast.inference.inpainter import Inpainter
    from uffc_fast.models.drop_in import FourierUnit
    from uffc_fast.models.units import UnbiasedFourierUnit
    from uffc_fast.ops import use_backend
    from uffc_fast.training.run import train, train_mae
    from uffc_fast.weights.models import create_model, load, save
else:
    from uffc_fast import export  # a package that can be called, and imports nothing until it is

__version__ = "0.1.0"

# Imported on first use, so that `uffc --help` does not wait for torch.
_HOMES = {
    "FourierUnit": "models.drop_in",
    "Inpainter": "inference.inpainter",
    "UnbiasedFourierUnit": "models.units",
    "create_model": "weights.models",
    "evaluate": "evaluation.evaluate",
    "inpaint": "inference.api",
    "load": "weights.models",
    "save": "weights.models",
    "train": "training.run",
    "train_mae": "training.run",
    "use_backend": "ops",
}
__all__ = [
    "BackendError",
    "FourierUnit",
    "Inpainter",
    "InputError",
    "TrainingError",
    "UffcError",
    "UnbiasedFourierUnit",
    "create_model",
    "evaluate",
    "export",
    "inpaint",
    "load",
    "save",
    "train",
    "train_mae",
    "use_backend",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    globals()[name] = getattr(home, name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
