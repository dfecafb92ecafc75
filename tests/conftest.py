import os
import sys

import pytest
import torch

# No test, and no process that one starts, can reach for the published file.
os.environ["UFFC_BIG_LAMA_URL"] = "file:///nowhere/big-lama.pt"
sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report that to its makers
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
    from uffc_fast.ops.backends import availability

    pytest.importorskip("triton")
    if torch.cuda.is_available():
        if obstacle := availability.why_unavailable(request.param, torch.device("cuda", 0)):
            pytest.skip(obstacle)
    elif request.param == "cuda":
        module = request.getfixturevalue("host_extension")
        monkeypatch.setattr(availability, "extension", lambda: module)
    torch.backends.cudnn.allow_tf32 = False
    # In this mode `torch.empty` is full of NaN, so an element that is never written shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield request.param
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.allow_tf32 = True
    availability.load.cache_clear()


@pytest.fixture
def photos(tmp_path):
    from support import photo_folder

    return photo_folder(tmp_path / "photos")


@pytest.fixture(scope="session")
def mae_folder(tmp_path_factory):
    """A small random ViT-MAE, as transformers saves one."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    sizes |= {f"decoder_{name}": size for name, size in sizes.items()}
    config = transformers.ViTMAEConfig(**sizes, initializer_range=0.2)
    folder = tmp_path_factory.mktemp("mae")
    transformers.ViTMAEForPreTraining(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def resnet_file(tmp_path_factory):
    from uffc_fast.models.resnet import resnet50_shapes

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("resnet") / "resnet.pth"
    torch.save(resnet50_shapes(8, (1, 1, 2, 1)), path)
    return str(path)


@pytest.fixture
def recipe(mae_folder, resnet_file):
    """Settings for a toy run with every loss."""
    from support import TOY

    return TOY | {
        "loss.mae_weights": mae_folder,
        "loss.resnet_weights": resnet_file,
        "loss.r1_every": 2,
    }


@pytest.fixture
def priors(mae_folder):
    return {"prior_features": True, "prior_attention": 2, "mae": mae_folder, "mae_width": 16}
