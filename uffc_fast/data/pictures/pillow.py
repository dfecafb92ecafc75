"""Opening picture files with Pillow, with one kind of error for all that can go wrong."""

import contextlib
import functools
import io
import math
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from uffc_fast.data.pictures import jpeg, png, tiff
from uffc_fast.data.pictures.metadata import Blocks
from uffc_fast.data.pictures.sources import Source, for_decoder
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
    """Pillow's names for the formats that may be opened; HEIF only if its extra is installed."""
    try:
        import pillow_heif
    except ImportError:
        return _FORMATS
    pillow_heif.register_heif_opener()
    return [*_FORMATS, "HEIF"]


def check_size(width: int, height: int, what: object) -> None:
    """Raise `InputError`, naming `what`, if a picture of this size is empty or over the limit."""
    if not width * height:
        raise InputError(f"{what} is {width}x{height}, so it has no pixels")
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{what} is {width}x{height}; the limit is {MAX_PIXELS // 10**6} megapixels"
        )


@contextlib.contextmanager
def decoding(path: Source) -> Iterator[None]:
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
            f"{path} is not a picture that can be read: another kind of file, a damaged one, "
            "or a 12-bit JPEG"
        ) from error
    except Exception as error:  # decoders raise nearly every built-in type on damaged files
        raise InputError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from error


def signature(path: Source) -> bytes:
    """The first bytes of a file, which tell its format."""
    with path.open("rb") as file:
        return file.read(8)


def _open(source: Source | bytes, blocks: Blocks | None = None) -> Image.Image:
    """`blocks` is the metadata that was taken out of `source`, which may state its orientation."""
    file = io.BytesIO(source) if isinstance(source, bytes) else for_decoder(source)
    image = Image.open(file, "r", formats())
    if blocks:
        image.info.update(exif=blocks.exif, xmp=blocks.xmp)
    return image


def _to_8_bits(samples: np.ndarray, what: object) -> np.ndarray:
    """Floats and wide integers state no range: white is 1, 255 or 65535, whichever fits."""
    if samples.dtype in (np.uint8, np.uint16):
        return (samples >> (8 * samples.itemsize - 8)).astype(np.uint8)
    low, high = float(samples.min()), float(samples.max())
    # A little may lie outside the range, as after sharpening.
    for white, least in ((1, -math.inf), (255, 16), (65535, 4096)):
        if least <= high <= 1.5 * white and low >= -0.5 * white:
            return np.rint(samples.clip(0, white) * np.float32(255 / white)).astype(np.uint8)
    raise InputError(
        f"{what} has samples from {low:g} to {high:g}, so white is unclear; "
        "scale them to run from 0 to 1, or convert it to 8 or 16 bits"
    )


def _open_tiff(path: Source) -> Image.Image:
    page = tiff.main_page(path)
    check_size(page.width, page.height, path)
    if page.is_plain:
        image = _open(path)
        image.seek(page.number)
        return image
    pixels, count, _ = tiff.read_samples(path, page.number)
    colours = _to_8_bits(pixels[:, :, :count], path)
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[count]
    image = Image.frombytes(mode, (page.width, page.height), colours.tobytes())
    if pixels.shape[2] > count:
        image = image.convert("RGB")
        image.putalpha(Image.fromarray(_to_8_bits(pixels[:, :, count], path)))
    image.getexif()[ExifTags.Base.Orientation] = page.turn
    return image


def _open_any(path: Source) -> Image.Image:
    start = signature(path)
    if start.startswith(jpeg.START):
        segments, trailer = jpeg.split(path.read_bytes())
        _, blocks = jpeg.read_metadata(segments, trailer)
        return _open(jpeg.pixels_only(segments, trailer is not None), blocks)
    if start == png.SIGNATURE:
        content = path.read_bytes()
        _, blocks = png.read_metadata(content)
        return _open(png.pixels_only(content), blocks)
    if start.startswith(tiff.SIGNATURES):
        return _open_tiff(path)
    return _open(path)


@contextlib.contextmanager
def opened(path: Source) -> Iterator[Image.Image]:
    """The file's main picture, as a rule not yet decoded, whatever state its metadata is in.

    A TIFF of more than 8 bits comes at 8. Raises `InputError` if the pixels cannot be read.
    """
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
    with decoding(path), _open_any(path) as image:
        check_size(*image.size, path)
        yield image


def may_be_lossy(image: Image.Image) -> bool:
    """Whether the format that `image` was opened from can add noise of its own."""
    if image.format == "TIFF":
        return "jpeg" in image.info.get("compression", "")
    return image.format in ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")


def valid_turn(turn: object) -> int:
    """An EXIF orientation, or 1 if it is not one."""
    return int(turn) if isinstance(turn, int) and turn in _TURNS else 1


def orientation(image: Image.Image) -> int:
    """Call it after loading: Pillow turns a TIFF as it loads, and then drops the tag."""
    try:
        return valid_turn(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # damaged EXIF raises nearly every built-in type, and viewers ignore it
        return 1


def upright(pixels: np.ndarray, turn: int) -> np.ndarray:
    """A view of stored pixels as they are seen under EXIF orientation `turn`."""
    transpose, axes = _TURNS.get(turn, (False, ()))
    return np.flip(pixels.swapaxes(0, 1) if transpose else pixels, axes)


def as_stored(pixels: np.ndarray, turn: int) -> np.ndarray:
    """The inverse of `upright`."""
    return upright(pixels, {6: 8, 8: 6}.get(turn, turn))


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB as it looks on a white page."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray(_to_8_bits(np.asarray(image), "the image"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
