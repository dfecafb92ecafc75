"""Giving a fill that was made at a reduced size the octaves that it lacks.

Patches are matched by how they look when reduced alike, as in example-based super-resolution
(Freeman, Jones and Pasztor, IEEE CG&A 2002). The result, reduced again, is the fill that was given.
"""

import torch
from torch import Tensor

from uffc_fast.patches import levels, planes
from uffc_fast.patches.edges import straightened
from uffc_fast.patches.field import SIZE, Field, Likeness, searchable
from uffc_fast.patches.levels import Colours, Level
from uffc_fast.patches.vote import crisp, seamless, vote

_RELIT = 0.9
_REMOTENESS = 0.5  # for a match as far away as the hole is wide
_DETAIL, _TEXTURE = 0.5, 0.5  # beside the soft colours, which are all that is sure in the hole
_SHARPNESS, _LAST_SHARPNESS = 1.0, 3.0
_FIRST_SEARCHES, _TURNS = 8, 2
_LARGE = 200_000  # pixels of hole, from which a level takes half the turns at twice the stride


def _finest(colours: Colours, picture: Tensor, soft: Tensor, known: Tensor, hole: Tensor) -> Level:
    """The soft colours, the brightness that they lack, and its texture."""
    soft, brightness = colours.encode(soft), colours.encode(picture)[:, :, 0]
    texture = levels.texture(brightness, known).mul_(_TEXTURE)
    detail = (brightness - soft[:, :, 0]).mul_(_DETAIL).mul_(known)
    return Level(torch.cat([soft, detail[:, :, None], texture], 2), soft.shape[2], known, hole, 1)


def _match(ladder: list[Level], likeness: Likeness) -> Field:
    """The finest level's matches. The votes on the way leave the soft colours as they are."""
    fine, field = slice(ladder[0].colours, None), None
    for level in reversed(ladder):
        is_large = int(level.touched.sum()) > _LARGE
        stride = 4 if level.scale == 1 or is_large else 2
        coarse, field = field, Field(level, (level.known | level.touched).float(), stride, likeness)
        if coarse is None:
            box = levels.bounds(level.touched, SIZE)
            texture = level.features[box][:, :, -2:]
            texture.copy_(planes.membrane(texture, level.known[box][:, :, None].float()))
            field.start(rounds=_FIRST_SEARCHES)
        else:
            field.inherit(coarse)
        for _ in range(_TURNS // 2 if is_large else _TURNS):
            vote(field, _SHARPNESS, fine)
            field.search()
    assert field is not None
    vote(field, _LAST_SHARPNESS, fine)
    return field


def _held_to(picture: Tensor, small: Tensor, hole: Tensor, shrink: int, colours: Colours) -> Tensor:
    """The pixels of `hole`, with the low frequencies of `small`, and its edges as straight."""
    inside = planes.pooled(hole.float(), shrink)
    cells = levels.bounds(inside > 0, 2)
    box = tuple(slice(shrink * span.start, shrink * span.stop) for span in cells)
    part, wanted, is_filled = picture[box], small[cells], inside[cells][:, :, None] > 0.5
    for _ in range(2):
        error = (wanted - planes.pooled(part, shrink)) * is_filled
        part += planes.enlarged(error, shrink, part.shape, "bicubic") * hole[box][:, :, None]
    return straightened(part, colours.encode(wanted)[:, :, 0], shrink)[hole[box]]


def add_detail(image: Tensor, known: Tensor, hole: Tensor, small: Tensor, shrink: int) -> Tensor:
    """The pixels [N, C] of `hole`: `small` enlarged, with detail from where `image` is `known`.

    `small` is all of the picture, hole filled, reduced by the factor `shrink`. No other pixel of
    `image` is read. If no whole patch is known, the fill is only enlarged.
    """
    soft = planes.enlarged(small, shrink, image.shape, "bicubic")
    if min(hole.shape) < SIZE or planes.any_within(~known, SIZE).all():
        return soft[hole]
    height, width = hole.shape
    halvings = max(min(shrink // 2, min(height, width) // (2 * SIZE)).bit_length() - 1, 0)
    colours, picture = Colours(image, known), torch.where(known[:, :, None], image, soft)
    picture, soft, known, hole = (
        levels.padded(x, 4 << halvings) for x in (picture, soft, known, hole)
    )
    finest = _finest(colours, picture, soft, known, hole)
    del soft
    ladder = searchable(levels.pyramid(finest, halvings + 1, finest.colours))
    field = _match(ladder, Likeness(_RELIT, _REMOTENESS / float(hole.sum()) ** 0.5))

    box, result = seamless(field, picture, _LAST_SHARPNESS, relit=1)
    steepness = finest.features[box][:, :, -2:] / _TEXTURE
    result = crisp(result, colours.encode(result)[:, :, 0], steepness)
    picture[box] = torch.where(hole[box][:, :, None], result, picture[box])
    return _held_to(picture[:height, :width], small, hole[:height, :width], shrink, colours)
