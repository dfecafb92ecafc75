import subprocess
import sys

import numpy as np
import pytest
import torch

import uffc_fast as uf
from support import small_model, uffc
from uffc_fast.export.files import check_target
from uffc_fast.models.config import PRESETS
from uffc_fast.training.tasks.networks import set_adaclip_share

SHAPES = [(1, 32, 32), (2, 40, 72), (1, 67, 101), (1, 9, 5), (1, 256, 296)]

# Both tools' calls, in a process that cannot import this package.
OTHER_TOOLS = """
import sys
sys.modules["uffc_fast"] = None
import numpy as np, torch

photo, hole = np.load("photo.npy"), np.load("hole.npy")
image = torch.from_numpy(photo.transpose(2, 0, 1).astype("float32") / 255)[None]
mask = torch.from_numpy((hole[None] > 0) * 1)[None]
iopaint = torch.jit.load("model.pt", map_location="cpu").to("cpu").eval()
with torch.no_grad():
    first = iopaint(image, mask)
simple_lama = torch.jit.load("model.pt", map_location=torch.device("cpu")).eval()
with torch.inference_mode():
    second = simple_lama(image, mask)
np.save("results.npy", [result[0].permute(1, 2, 0).numpy() for result in (first, second)])
"""


def case(batch, height, width):
    image, mask = torch.rand(batch, 3, height, width), torch.zeros(batch, 1, height, width)
    mask[:, :, 3 : height // 2, 1 : width // 2] = 1
    return image, mask


def responsive(preset, priors=None, **overrides):
    """A model in whose result every part shows: its statistics are those of its activations."""
    model = small_model(preset, **(priors if "far" in preset else {}), **overrides).train()
    for name, parameter in model.named_parameters():
        if name.endswith("scales"):
            parameter.data.fill_(1)
    for module in model.modules():
        module.momentum = 1.0
    with torch.no_grad():
        model(*case(2, 64, 64))
    return model.eval()


def assert_fills_alike(run, model):
    for shape in SHAPES:
        image, mask = case(*shape)
        with torch.no_grad():
            expected = uf.inpaint(model, image, mask, full=True)
        torch.testing.assert_close(torch.as_tensor(run(image, mask)), expected, rtol=0, atol=1e-4)


def in_onnx_runtime(path):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    ends = {end.name: end.shape for end in (*session.get_inputs(), *session.get_outputs())}
    channels = {"image": 3, "mask": 1, "result": 3}
    assert ends == {name: ["batch", c, "height", "width"] for name, c in channels.items()}
    return lambda image, mask: session.run(None, {"image": image.numpy(), "mask": mask.numpy()})[0]


def in_openvino(path):
    core = pytest.importorskip("openvino").Core()
    compiled = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda image, mask: compiled({"image": image.numpy(), "mask": mask.numpy()})["result"]


def in_opencv(path):
    network = pytest.importorskip("cv2", minversion="5").dnn.readNetFromONNX(str(path))

    def run(image, mask):
        network.setInput(image.numpy(), "image")
        network.setInput(mask.numpy(), "mask")
        return network.forward()

    return run


@pytest.mark.parametrize("kind", ["lama", "uffc-far", "spatial"])
def test_one_onnx_file_runs_at_any_size_in_three_runtimes(tmp_path, kind, priors):
    overrides = {"unit": "spatial"} if kind == "spatial" else {}
    model = responsive(kind.replace("spatial", "lama"), priors, blocks=2, **overrides)
    uf.save(model, tmp_path / "model.safetensors")
    assert uffc("export", tmp_path / "model.safetensors", tmp_path / "model.onnx") == 0
    check_target(tmp_path / "model.onnx")  # it may be exported again
    for runtime in (in_onnx_runtime, in_opencv, in_openvino):
        assert_fills_alike(runtime(tmp_path / "model.onnx"), model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("preset", PRESETS)
def test_torchscript_runs_every_preset_at_any_size(tmp_path, preset, priors):
    model = responsive(preset, priors, position_size=(10, 14))  # the size that is usually traced
    if preset == "tiny":
        set_adaclip_share(model, 0.5)
    uf.export(model, tmp_path / "model.pt", format="torchscript")
    script = torch.jit.load(tmp_path / "model.pt")
    assert_fills_alike(lambda image, mask: script(image, mask.long()), model)
    assert '"cpu"' not in str(script.inlined_graph)

    again = uf.load(tmp_path / "model.pt")
    assert again.config == model.config
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_other_tools_call_the_torchscript_file_without_this_package(tmp_path):
    model = responsive("uffc")
    uf.save(model, tmp_path / "model.safetensors")
    for _ in range(2):  # it replaces itself
        assert (
            uffc(
                "export",
                tmp_path / "model.safetensors",
                tmp_path / "model.pt",
                "--format",
                "torchscript",
            )
            == 0
        )
    photo = np.random.default_rng(0).integers(256, size=(48, 72, 3), dtype=np.uint8)
    hole = np.zeros((48, 72), np.uint8)
    hole[10:30, 20:50] = 255
    np.save(tmp_path / "photo.npy", photo)
    np.save(tmp_path / "hole.npy", hole)
    subprocess.run([sys.executable, "-c", OTHER_TOOLS], cwd=tmp_path, check=True)
    expected = uf.inpaint(model, photo.astype("float32") / 255, hole, full=True)
    for result in np.load(tmp_path / "results.npy"):
        np.testing.assert_allclose(result, expected, atol=1e-4)
        assert np.array_equal((result * 255).round()[hole == 0], photo[hole == 0])


@pytest.mark.parametrize(
    ("preset", "cause"), [("tiny-lama", "statistical equalization"), ("tiny", "uffc unit")]
)
def test_lamas_layout_refuses_what_it_cannot_hold(tmp_path, preset, cause):
    uf.save(small_model(preset), tmp_path / "model.safetensors")
    message = uffc("export", tmp_path, tmp_path / "out.pth")
    assert cause in message and "--format torchscript" in message
    assert "one of the inputs" in uffc("export", tmp_path, tmp_path / "model.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_the_command_says_who_cannot_load_lamas_layout(tmp_path, caplog):
    spandrel = pytest.importorskip("spandrel")
    uf.export(small_model("lama"), tmp_path / "small.pt")
    assert "spandrel cannot load" in caplog.text and "need --format torchscript" in caplog.text
    with pytest.raises(RuntimeError, match="state_dict"):
        spandrel.ModelLoader().load_from_file(tmp_path / "small.pt")


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("out.onnx", "torchscript", "must end in .pt or .pth"),
        ("out.pt", "torchscrip", "did you mean 'torchscript'"),
        ("out.txt", None, "must end in .onnx or"),
    ],
)
def test_a_wrong_target_is_refused_before_the_model_is_fetched(tmp_path, name, kind, words):
    with pytest.raises(uf.InputError, match=f"(?i){words}"):
        uf.export("big-lama", tmp_path / name, kind)


def test_python_exports_by_path_and_keeps_its_source(tmp_path):
    uf.export(small_model("lama"), tmp_path / "a.pt")
    uf.export(str(tmp_path / "a.pt"), str(tmp_path / "b.safetensors"))
    torch.testing.assert_close(
        *(uf.load(tmp_path / n).state_dict() for n in ("a.pt", "b.safetensors"))
    )
    with pytest.raises(uf.InputError, match="one of the inputs"):
        uf.export(tmp_path / "a.pt", tmp_path / "a.pt", "torchscript")
    torch.save({}, tmp_path / "mine.pt")
    with pytest.raises(uf.InputError, match="never overwritten"):
        uf.export(small_model(), tmp_path / "mine.pt", "torchscript")
