"""Giving a fill that was made at a reduced size the octaves that it lacks.

Patches are matched by how they look when reduced alike, as in example-based super-resolution
(Freeman, Jones and Pasztor, IEEE CG&A 2002). The result, reduced again, is the fill that was given.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from uffc_fast.patches import levels, planes
from uffc_fast.patches.edges import straightened
from uffc_fast.patches.field import SIZE, Field, Likeness, searchable
from uffc_fast.patches.levels import Box, Colours, Level
from uffc_fast.patches.vote import crisp, seamless, vote

# A model may paint a colour that the photo has only across edges, whose detail would be a mesh.
_RELIT = 0.99
_REMOTENESS = 0.25  # for a match as far away as the hole is wide
_DETAIL, _TEXTURE = 0.3, 0.03  # beside the soft colours, which are all that is sure in the hole
_SMOOTHER = 1.2  # than the truth, as the best match of a soft patch tends to be
_SHARPNESS, _LAST_SHARPNESS = 1.0, 3.0
_REACH = 512  # pixels round the hole that patches come from
_FIRST_SEARCHES = 8
_SMALL, _LARGE = 100_000, 1_000_000  # holes, in a level's own pixels


def _finest(colours: Colours, picture: Tensor, soft: Tensor, known: Tensor, hole: Tensor) -> Level:
    """The soft colours, the brightness that they lack, and its texture."""
    soft, brightness = colours.encode(soft), colours.encode(picture)[:, :, 0]
    texture = levels.texture(brightness, known).mul_(_TEXTURE)
    detail = (brightness - soft[:, :, 0]).mul_(_DETAIL).mul_(known)
    return Level(torch.cat([soft, detail[:, :, None], texture], 2), soft.shape[2], known, hole, 1)


def _passes(ladder: list[Level]) -> Iterator[tuple[Level, int, int]]:
    """Each level with its stride and turns. A last, denser vote evens out the matches' errors."""
    for level in reversed(ladder):
        area = int(level.touched.sum())
        if level.scale > 1 and area <= _SMALL:
            yield level, 2, 4
        else:
            yield level, 4, 3 if area <= _LARGE else 1
    if area <= _LARGE:
        yield level, 2, 1


def _match(ladder: list[Level], likeness: Likeness) -> Field:
    """The finest level's matches. The votes on the way leave the soft colours as they are."""
    fine, field = ladder[0].colours, None
    for level, stride, turns in _passes(ladder):
        coarse, field = field, Field(level, (level.known | level.touched).float(), stride, likeness)
        if coarse is None:
            box = levels.bounds(level.touched, SIZE)
            texture = level.features[box][:, :, -2:]
            texture.copy_(planes.membrane(texture, level.known[box][:, :, None].float()))
            field.start(rounds=_FIRST_SEARCHES)
        else:
            field.inherit(coarse)
        for _ in range(turns):
            vote(field, _SHARPNESS, fine)
            field.search()
    assert field is not None
    vote(field, _LAST_SHARPNESS, fine)
    return field


def _round(hole: Tensor, margin: int, shrink: int) -> tuple[Box, Box]:
    """A box round `hole` that is made of whole reduced pixels: at full size, and reduced."""
    down, across = (
        slice(s.start // shrink, -(-s.stop // shrink)) for s in levels.bounds(hole, margin)
    )
    rows, columns = (slice(s.start * shrink, s.stop * shrink) for s in (down, across))
    return (rows, columns), (down, across)


def _held_to(picture: Tensor, small: Tensor, hole: Tensor, shrink: int, colours: Colours) -> Tensor:
    """The pixels of `hole`, with the low frequencies of `small`, and its edges as straight."""
    box, cells = _round(hole, 2 * shrink, shrink)
    part, wanted = picture[box], small[cells]
    is_filled = planes.pooled(hole[box].float(), shrink)[:, :, None] > 0.5
    part[hole[box]] = straightened(part, colours.encode(wanted)[:, :, 0], shrink)[hole[box]]
    for _ in range(3):
        error = (wanted - planes.pooled(part, shrink)) * is_filled
        part += planes.enlarged(error, shrink, part.shape, "bicubic") * hole[box][:, :, None]
    return part[hole[box]]


def add_detail(image: Tensor, known: Tensor, hole: Tensor, small: Tensor, shrink: int) -> Tensor:
    """The pixels [N, C] of `hole`: `small` enlarged, with detail from where `image` is `known`.

    `small` is all of the picture, hole filled, reduced by the factor `shrink`. No other pixel of
    `image` is read. If no whole patch is known, the fill is only enlarged.
    """
    box, cells = _round(hole, _REACH, shrink)
    image, known, hole, small = image[box], known[box], hole[box], small[cells]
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
    steepness = finest.features[box][:, :, -2:] * (_SMOOTHER / _TEXTURE)
    result = crisp(result, colours.encode(result)[:, :, 0], steepness)
    picture[box] = torch.where(hole[box][:, :, None], result, picture[box])
    return _held_to(picture[:height, :width], small, hole[:height, :width], shrink, colours)
