"""The CUDA source's variant for sm_75, which multiplies only in float16.

With no GPU it is built for the host. On a GPU these run the installed extension, which is that
variant on a T4, or on any card after a build with UFFC_ARCHITECTURES=75-virtual.
"""

import os

import pytest
import torch

from support import DEVICE, GPU
from tests.kernels import test_primitives as primitives
from uffc_fast.ops.backends import availability
from uffc_fast.ops.backends.protocol import Geometry

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)

SHAPES = [
    *dict.fromkeys(case[:-1] for case in primitives.CONVOLUTIONS),
    (1, 2, 3, 8, 8, 1, Geometry(), False),  # one step, so nothing is fetched ahead
    (3, 15, 13, 72, 136, 1, Geometry(), True),  # an odd number of steps, on large tiles
]


@pytest.fixture(scope="module")
def host_extension():
    import host_build

    path = os.environ.get("UFFC_TEST_EXTENSION") or host_build.build(architecture=75)
    return host_build.load(path)


@pytest.fixture
def extension(backend):
    module = availability.extension()
    architecture = module.architecture(0)
    if GPU and architecture != 75:
        pytest.skip(f"this card runs the extension's code for sm_{architecture}")
    assert architecture == 75
    return module


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape[:6])))
def test_convolution(backend, extension, shape):
    primitives.test_convolution(backend, (*shape, torch.float16))


@pytest.mark.parametrize(
    "case", primitives.FUSED[:4], ids=lambda case: "-".join(map(str, case[:6]))
)
def test_epilogues(backend, extension, case):
    primitives.test_epilogues(backend, (*case[:-1], torch.float16))


@pytest.mark.parametrize("entry", ["gather_product", "weight_product"])
@pytest.mark.parametrize("kind", ["bfloat16", "tf32", "float32"])
def test_other_types_are_refused(extension, entry, kind):
    with pytest.raises(RuntimeError, match="only in float16"):
        getattr(extension, entry)(extension.Problem(), kind, DEVICE.index or 0, 0)
