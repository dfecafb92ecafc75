import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def host_extension():
    import host_build

    return host_build.load(os.environ.get("UFFC_TEST_EXTENSION") or host_build.build())


@pytest.fixture(params=["triton", "cuda"])
def backend(request, monkeypatch):
    """A kernel back end: the real one on a GPU; otherwise interpreted, or built for the host."""
    from uffc_fast.ops import backends

    pytest.importorskip("triton")
    if request.param == "cuda" and not torch.cuda.is_available():
        module = request.getfixturevalue("host_extension")
        monkeypatch.setattr(backends, "extension", lambda: module)
    torch.backends.cudnn.allow_tf32 = False
    # In this mode `torch.empty` is full of NaN, so an element that is never written shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield request.param
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.allow_tf32 = True
    backends._load.cache_clear()
