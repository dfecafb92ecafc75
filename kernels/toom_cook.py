"""The matrices and the tiles of Winograd's F(4x4, 3x3) (Lavin and Gray, CVPR 2016).

A tile of 6x6 inputs gives 4x4 outputs by 36 multiplications, where the direct way takes 144. Each
matrix below is applied along both axes of a tile. The rows of those that lead into a product have
an absolute sum of 1, so that no transformed value is larger than the largest that went in.
"""

from typing import NamedTuple

import numpy as np

Matrix = tuple[tuple[float, ...], ...]

SIDE, OUTPUTS = 6, 4  # of a tile
# With infinity. In float16 these have a third of the error of the textbook's 0, ±1 and ±2.
_POINTS = np.array([0, 0.7, -0.7, 1.5, -1.5])


def _powers(count: int) -> np.ndarray:
    """[6, count]: from a polynomial's coefficients to its values at the points."""
    return np.vstack((np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]))


def _normalised(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sums = np.abs(matrix).sum(1)
    return matrix / sums[:, None], sums


def _exact(matrix: np.ndarray) -> Matrix:
    """With true zeros, which the kernels skip."""
    return tuple(tuple(float(x) if abs(x) > 1e-12 else 0.0 for x in row) for row in matrix)


_input, _input_sums = _normalised(np.linalg.inv(_powers(SIDE)).T)
_weight, _weight_sums = _normalised(_powers(3))
_output = _powers(OUTPUTS).T * _input_sums * _weight_sums
_gradient, _gradient_sums = _normalised(_output.T)

INPUT = _exact(_input)  # [6, 6]
WEIGHT = _exact(_weight)  # [6, 3]
OUTPUT = _exact(_output)  # [4, 6]
GRADIENT = _exact(_gradient)  # [6, 4]
INPUT_GRADIENT = _exact(_input.T * _gradient_sums)  # [6, 6]
WEIGHT_GRADIENT = _exact(_weight.T * _gradient_sums)  # [3, 6]


class Tiles(NamedTuple):
    """How a batch is cut. A dilated convolution is a plain one on each of the interleaved grids.

    Along an axis, in rolled order, tile t starts at t // d * 4d + t % d, for the dilation d, and
    its outputs are d apart. Tiles are numbered by image, then row, then column.
    """

    batch: int
    height: int
    width: int
    dilation: int
    roll: int  # rows
    zero_padded: bool  # or else reflected

    def along(self, size: int) -> int:
        """How many tiles an axis of that `size` has."""
        blocks, rest = divmod(size, OUTPUTS * self.dilation)
        return blocks * self.dilation + min(rest, self.dilation)

    @property
    def every(self) -> range:
        """The numbers of all the tiles."""
        return range(self.batch * self.along(self.height) * self.along(self.width))
