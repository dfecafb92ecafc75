"""`inpaint`: one call, for a program that keeps no `Inpainter`."""

from collections.abc import Sequence
from typing import Any, overload

from PIL import Image

from uffc_fast.errors import InputError
from uffc_fast.inference.arguments import InMemory, Masks, Picture, Place
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.models.generator import Generator

Model = Generator | Inpainter | Place | None


@overload
def inpaint(model: Model, image: Place, mask: Masks = None, **options: Any) -> Image.Image: ...
@overload
def inpaint(model: Model, image: InMemory, mask: Masks = None, **options: Any) -> InMemory: ...
@overload
def inpaint(
    model: Model, image: list[Any] | tuple[Picture, ...], mask: Masks = None, **options: Any
) -> list[Any]: ...
def inpaint(
    model: Model, image: Picture | Sequence[Picture], mask: Masks = None, **options: Any
) -> Any:
    """A copy of `image` with the hole that `mask` shows filled, and every other pixel as it was.

    `model` is a generator, a name or path that `load` takes, or None to fill from patches of the
    image. `options` are `Inpainter`'s: `precision`, `full`, `detail`, `invert`, `dilate`,
    `large_hole`, `fit`, `steps` and `device`. For many calls, keep an `Inpainter` and call that;
    it also says which kinds of image and mask there are.

    Raises `InputError` for a model, an image, a mask or an option that cannot be used.
    """
    if isinstance(model, Inpainter) and options:
        raise InputError("an Inpainter takes its options when it is made")
    inpainter = model if isinstance(model, Inpainter) else Inpainter(model, pack=False, **options)
    return inpainter(image, mask)
