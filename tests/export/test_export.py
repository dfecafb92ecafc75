import pytest
import torch

import uffc_fast as uf
from support import small_model, uffc
from uffc_fast.export.files import check_target


@pytest.mark.parametrize("kind", ["lama", "uffc-far", "spatial"])
def test_one_onnx_file_runs_at_any_size(tmp_path, kind, priors):
    runtime = pytest.importorskip("onnxruntime")
    settings = {"lama": {}, "uffc-far": priors, "spatial": {"unit": "spatial"}}[kind]
    model = small_model(kind.replace("spatial", "lama"), blocks=2, **settings)
    for name, parameter in model.named_parameters():
        if name.endswith("scales"):
            parameter.data.fill_(1)
    uf.save(model, tmp_path / "model.safetensors")
    assert uffc("export", tmp_path / "model.safetensors", tmp_path / "model.onnx") == 0
    check_target(tmp_path / "model.onnx")  # it may be exported again
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for shape in [(1, 32, 32), (2, 40, 72), (1, 67, 101), (1, 9, 5), (1, 256, 264)]:
        image, mask = torch.rand(shape[0], 3, *shape[1:]), torch.zeros(shape[0], 1, *shape[1:])
        mask[:, :, 3 : shape[1] // 2, 1 : shape[2] // 2] = 1
        (result,) = session.run(None, {"image": image.numpy(), "mask": mask.numpy()})
        torch.testing.assert_close(
            torch.tensor(result), uf.inpaint(model, image, mask, full=True), rtol=0, atol=1e-4
        )


@pytest.mark.parametrize(
    ("preset", "cause"), [("tiny-lama", "statistical equalization"), ("tiny", "uffc unit")]
)
def test_lamas_layout_refuses_what_it_cannot_hold(tmp_path, preset, cause):
    uf.save(small_model(preset), tmp_path / "model.safetensors")
    assert cause in uffc("export", tmp_path, tmp_path / "out.pth")
    assert "one of the inputs" in uffc("export", tmp_path, tmp_path / "model.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
