import numpy as np
import pytest
from PIL import Image

import uffc_fast as uf
from support import small_model, uffc


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    uf.save(small_model(), path)
    return path


@pytest.fixture
def inpaint(tmp_path, monkeypatch, model_file):
    """`uffc inpaint` in a folder that has a model, and a mask for photos of 56x48."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(model_file.read_bytes())
    hole = np.zeros((48, 56), bool)
    hole[5:20, 10:30] = True
    Image.fromarray(hole).save("mask.png")
    return lambda photo, *more, mask="mask.png": uffc(
        "inpaint", photo, mask, "--model", "model.safetensors", *more
    )
