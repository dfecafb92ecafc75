"""The matrices and the tiles of Winograd's convolutions (Lavin and Gray, CVPR 2016).

With 3x3 taps, a tile of 6x6 inputs gives 4x4 outputs by 36 multiplications, where the direct way
takes 144. With 4x4 taps it gives 3x3 outputs, at the same saving.
"""

from typing import NamedTuple

import numpy as np

Matrix = tuple[tuple[float, ...], ...]

SIDE = 6  # of a tile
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


class Form(NamedTuple):
    """The matrices for one size of kernel. Each is applied along both axes of a tile.

    The rows of those that lead into a product have an absolute sum of 1, so that no transformed
    value is larger than the largest that went in.
    """

    input: Matrix  # [6, 6]
    weight: Matrix  # [6, taps]
    output: Matrix  # [outputs, 6]
    gradient: Matrix  # [6, outputs]
    input_gradient: Matrix  # [6, 6]
    weight_gradient: Matrix  # [taps, 6]


def _form(taps: int) -> Form:
    inputs, input_sums = _normalised(np.linalg.inv(_powers(SIDE)).T)
    weight, weight_sums = _normalised(_powers(taps))
    output = _powers(SIDE + 1 - taps).T * input_sums * weight_sums
    gradient, gradient_sums = _normalised(output.T)
    adjoints = (inputs.T * gradient_sums, weight.T * gradient_sums)
    return Form(*map(_exact, (inputs, weight, output, gradient, *adjoints)))


FORMS = {taps: _form(taps) for taps in (3, 4)}  # by the side of the kernel


class Tiles(NamedTuple):
    """How a batch of outputs is cut. A dilated convolution is a plain one on interleaved grids.

    Along an axis, in rolled order, tile t starts at t // d * nd + t % d, for the dilation d, and
    its n outputs are d apart. Tiles are numbered by image, then row, then column.
    """

    batch: int
    height: int
    width: int
    dilation: int
    roll: int  # rows
    zero_padded: bool  # or else reflected
    taps: int  # along each axis of the kernel
    margin: int  # how many of them read before their output

    @property
    def outputs(self) -> int:
        """Along each axis of a tile."""
        return SIDE + 1 - self.taps

    @property
    def form(self) -> Form:
        """The matrices that transform them."""
        return FORMS[self.taps]

    def along(self, size: int) -> int:
        """How many tiles an axis of that `size` has."""
        blocks, rest = divmod(size, self.outputs * self.dilation)
        return blocks * self.dilation + min(rest, self.dilation)

    @property
    def every(self) -> range:
        """The numbers of all the tiles."""
        return range(self.batch * self.along(self.height) * self.along(self.width))
