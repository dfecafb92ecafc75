"""Keeping straight edges straight, where patches that do not quite line up would fray them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.patches import planes

_STEPS = (-1.5, -1.0, -0.5, 0.5, 1.0, 1.5)  # along the edge, in reduced pixels
_BENT, _STRAIGHT = 0.7, 0.9  # coherences between which a neighbourhood comes to count as an edge
_FAINT = 0.05  # a slope, by reduced pixel, below which an edge matters less than its grain


def _structure(brightness: Tensor) -> Tensor:
    """[h, w, 3]: the structure tensor, as its trace and the cosine and sine of twice its angle."""
    down, across = torch.gradient(brightness)
    moments = [down.square() + across.square(), across.square() - down.square(), 2 * down * across]
    return planes.blurred(torch.stack(moments, 2))


def straightened(picture: Tensor, brightness: Tensor, shrink: int) -> Tensor:
    """`picture` [H, W, C], averaged along the edges of its reduced `brightness` [h, w]."""
    if min(brightness.shape) < 2:
        return picture
    structure = planes.enlarged(_structure(brightness), shrink, picture.shape)
    energy, cosine, sine = structure.unbind(2)
    coherence = torch.hypot(cosine, sine) / (energy + _FAINT**2)
    share = ((coherence - _BENT) / (_STRAIGHT - _BENT)).clamp_(0, 1)
    on_edge = share > 0
    angle = torch.atan2(sine[on_edge], cosine[on_edge]) / 2
    along = shrink * torch.stack([-angle.sin(), angle.cos()], 1)  # across, and then down
    places, sides = on_edge.nonzero().flip(1) + 0.5, picture.new_tensor(on_edge.shape[::-1])

    image, values = picture.permute(2, 0, 1)[None], picture[on_edge]
    total = values.clone()
    for step in _STEPS:
        grid = (places + step * along) / sides * 2 - 1
        taken = F.grid_sample(image, grid[None, None], padding_mode="border", align_corners=False)
        total += taken[0, :, 0].T
    result = picture.clone()
    result[on_edge] = values.lerp_(total / (len(_STEPS) + 1), share[on_edge][:, None])
    return result
