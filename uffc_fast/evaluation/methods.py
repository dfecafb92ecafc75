"""The things that can be scored, each as a function from a case to its result."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from uffc_fast.data.pictures.photo import Photo
from uffc_fast.errors import InputError
from uffc_fast.evaluation.cases import FULL, OWN, Case, Cases, OwnCases
from uffc_fast.evaluation.results import Results
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.inference.runner import choose_precision
from uffc_fast.models.generator import Generator

Method = Callable[[Case], np.ndarray]
Filler = Callable[[np.ndarray, np.ndarray], np.ndarray]  # uint8 photo and boolean hole -> result
Scorable = Generator | Path | Filler | None  # None is the fill with no model


def _on_device(model: Generator, device: torch.device) -> Generator:
    """The model if it is there already, and otherwise a copy: the caller's stays where it is."""
    if next(model.parameters()).device == device:
        return model
    # `spectral_norm` and pruning keep a computed weight, which `deepcopy` refuses.
    kept = (item for module in model.modules() for item in vars(module).values())
    computed = {id(item): item.detach() for item in kept if isinstance(item, torch.Tensor)}
    return copy.deepcopy(model, computed).to(device)


def _filled(inpainter: Inpainter, case: Case) -> np.ndarray:
    result = Photo(case.photo.copy(), "rgb")
    inpainter.fill(result, case.hole)
    return result.pixels


def _of_model(model: Generator, precision: str | None) -> Method:
    """A crop gets the bare model on its whole frame, and a whole photo what a user would get."""
    # Named, so that no score depends on when a card's guard moved to float16.
    precision = choose_precision(model, next(model.parameters()).device, precision)
    inpainters = {full: Inpainter(model, precision=precision, full=full) for full in (False, True)}
    return lambda case: _filled(inpainters[case.kind not in (FULL, OWN)], case)


def _of_function(fill: Filler) -> Method:
    def run(case: Case) -> np.ndarray:
        result = np.asarray(fill(np.where(case.hole[..., None], 0, case.photo), case.hole.copy()))
        if result.dtype != np.uint8 or result.shape != case.photo.shape:
            raise InputError(
                f"a function to score must return uint8 {list(case.photo.shape)}, like its photo, "
                f"not {result.dtype} {list(result.shape)}"
            )
        return result

    return run


def method(given: Scorable, cases: Cases, device: torch.device, precision: str | None) -> Method:
    """How `given` fills `cases`. A generator runs on `device`, in `precision`.

    Raises `InputError` for anything but a generator, None, a function, or a folder with every
    result.
    """
    if given is None:
        return functools.partial(_filled, Inpainter(None, device=str(device)))
    if isinstance(given, Generator):
        return _of_model(_on_device(given, device), precision)
    if isinstance(given, Path):
        if not isinstance(cases, OwnCases):
            raise InputError("a folder of results needs the masks it was made with; give --masks")
        return Results(given, cases)
    if not callable(given):
        raise InputError(
            f"cannot score {given!r}: give a model from uf.load, a function, or a Path to results"
        )
    return _of_function(given)
