"""A picture as the search sees it, at a ladder of scales."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from uffc_fast.patches import planes

Box = tuple[slice, slice]

_KNOWN_SHARE = 0.6  # of a reduced pixel, for it to count as known
_CONTRAST, _FLATTEST = 0.2, 1e-5  # standard deviations
_CHROMA = 2.0  # a wrong hue shows more than a wrong brightness does
_TEXTURE = 1.0


@dataclass
class Level:
    """One scale. The search writes its estimate into `features`, where `hole` is."""

    features: Tensor  # [H, W, C], contiguous; the first `colours` channels are colours
    colours: int
    known: Tensor  # a pixel that is neither known nor in the hole is never looked at
    touched: Tensor  # what any of the hole falls on, which includes parts too thin to be unknown
    scale: int  # pixels of the picture along one of these

    @property
    def hole(self) -> Tensor:
        """The pixels that are to be filled."""
        return self.touched & ~self.known


def depth(area: Tensor) -> Tensor:
    """How far each pixel of `area` is from the nearest one outside it."""
    distance = ndimage.distance_transform_edt(area.cpu().numpy())
    return torch.from_numpy(distance).to(torch.float32).to(area.device)


def bounds(area: Tensor, margin: int) -> Box:
    """The box round `area`, which is not empty, with a margin as far as the picture allows."""
    rows, columns = (area.any(dim).nonzero()[[0, -1], 0].tolist() for dim in (1, 0))
    return (
        slice(max(rows[0] - margin, 0), min(rows[1] + 1 + margin, area.shape[0])),
        slice(max(columns[0] - margin, 0), min(columns[1] + 1 + margin, area.shape[1])),
    )


class Colours:
    """Brightness and differences of colour, scaled so that every picture has the same contrast.

    So a dark or a hazy picture is searched as any other is. The axes are the cosine transform's,
    which serves grey, RGB and four inks alike.
    """

    def __init__(self, image: Tensor, known: Tensor) -> None:
        count, channels = known.sum().clamp_min(1), image.shape[2]
        unknown = ~known[:, :, None]
        values = image.masked_fill(unknown, 0)
        self._mean = values.sum(1).sum(0) / count
        squares = values.sub_(self._mean).masked_fill_(unknown, 0).square_().sum()
        spread = float(squares / (count * channels)) ** 0.5

        index = torch.arange(channels, dtype=torch.float32)
        axes = torch.cos((index[:, None] + 0.5) * index * math.pi / channels)
        axes *= math.sqrt(3 / channels) / axes.norm(dim=0) * _CONTRAST / max(spread, _FLATTEST)
        axes[:, 1:] *= _CHROMA
        self._axes, self._inverse = axes.to(image.device), axes.inverse().to(image.device)

    def encode(self, image: Tensor) -> Tensor:
        """The colours of any [..., C]."""
        return (image - self._mean) @ self._axes

    def decode(self, colours: Tensor) -> Tensor:
        """The way back."""
        return colours @ self._inverse + self._mean


def texture(brightness: Tensor, known: Tensor) -> Tensor:
    """[H, W, 2]: how steep `brightness` is round each known pixel, down and across.

    It tells grass from a flat green at scales where the colours cannot (Newson et al., IPOL 2017).
    """
    result = brightness.new_zeros(*known.shape, 2)
    for dim in (0, 1):
        values, valid, out = (x.transpose(0, dim) for x in (brightness, known, result[:, :, dim]))
        both = torch.zeros_like(values)
        both[:-1] = valid[1:] & valid[:-1]
        out[:-1] = (values[1:] - values[:-1]).abs_().mul_(both[:-1])
        out.copy_(planes.blurred(out).div_(planes.blurred(both).clamp_min_(planes.TINY)))
    return result.mul_(known[:, :, None]).mul_(_TEXTURE)


def padded(x: Tensor, multiple: int) -> Tensor:
    """With zeros below and to the right, up to sides that `multiple` divides."""
    if x.shape[0] % multiple == x.shape[1] % multiple == 0:
        return x
    return F.pad(x, (0, 0) * (x.dim() - 2) + (0, -x.shape[1] % multiple, 0, -x.shape[0] % multiple))


def pyramid(finest: Level, count: int, whole: int = 0) -> list[Level]:
    """`count` levels, each half the size of the last.

    The first `whole` channels hold everywhere. The rest must be zero where they are not known.
    """
    levels = [finest]
    sums, share, touched = finest.features, finest.known.float(), finest.touched
    for _ in range(count - 1):
        sums, share = planes.halved(sums), planes.halved(share)
        touched = planes.any_within(touched, 2)[::2, ::2]
        known = share >= _KNOWN_SHARE
        features = sums * (known / share.clamp_min(planes.TINY))[:, :, None]
        features[:, :, :whole] = sums[:, :, :whole]
        scale = 2 * levels[-1].scale
        levels.append(Level(features.contiguous(), finest.colours, known, touched, scale))
    return levels
