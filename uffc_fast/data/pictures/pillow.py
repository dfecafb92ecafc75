"""Opening picture files with Pillow, with one kind of error for all that can go wrong."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from uffc_fast.errors import InputError

MAX_PIXELS = 160_000_000
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".tif", ".tiff"),
    *(".bmp", ".gif", ".ppm", ".pgm", *HEIC_SUFFIXES),
)
# Not EPS and its like, which Pillow reads by running another program.
_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM"]

# For each EXIF orientation: whether to transpose, and then which axes to reverse.
_TURNS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


@functools.cache
def formats() -> list[str]:
    try:
        import pillow_heif
    except ImportError:
        return _FORMATS
    pillow_heif.register_heif_opener()
    return [*_FORMATS, "HEIF"]


def check_size(width: int, height: int, what: object) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{what} is {width}x{height}; the limit is {MAX_PIXELS // 10**6} megapixels"
        )


@contextlib.contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turn whatever a decoder raises into an error that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        if path.suffix.lower() in HEIC_SUFFIXES and "HEIF" not in formats():
            raise InputError(f"{path} needs the `heic` extra: pip install pillow-heif") from error
        raise InputError(
            f"{path} is not a picture that can be read: another kind of file, or one with "
            "floating-point or 12-bit samples"
        ) from error
    except Exception as error:  # decoders raise nearly every built-in type on damaged files
        raise InputError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The file with its header read and its pixels not yet decoded."""
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    with decoding(path), Image.open(path, formats=formats()) as image:
        check_size(*image.size, path)
        yield image


def orientation(image: Image.Image) -> int:
    """Call it after loading: Pillow turns a TIFF as it loads, and then drops the tag."""
    turn = image.getexif().get(ExifTags.Base.Orientation)
    return turn if turn in _TURNS else 1


def upright(pixels: np.ndarray, turn: int) -> np.ndarray:
    """A view of stored pixels as they are seen under EXIF orientation `turn`."""
    transpose, axes = _TURNS.get(turn, (False, ()))
    return np.flip(pixels.swapaxes(0, 1) if transpose else pixels, axes)


def as_stored(pixels: np.ndarray, turn: int) -> np.ndarray:
    return upright(pixels, {6: 8, 8: 6}.get(turn, turn))


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB as it looks on a white page."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray((np.asarray(image).clip(0, 1) * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
