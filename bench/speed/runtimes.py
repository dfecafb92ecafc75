"""OpenVINO and ONNX Runtime on our own ONNX export, as peers on a CPU."""

import functools
import importlib.util
import pathlib
import sys
import tempfile
from collections.abc import Callable

import torch
from torch import Tensor

from uffc_fast.export import onnx
from uffc_fast.inference.guard import Complete
from uffc_fast.models.generator import Generator

_OPENVINO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def _exported(model: Generator) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.onnx")
        onnx.write(model, path)
        return path.read_bytes()


def _openvino(file: bytes, height: int, width: int, precision: str) -> Complete:
    """Compiled for the one size, as stock is."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report home
    import openvino

    core = openvino.Core()
    graph = core.read_model(file)
    graph.reshape({"image": [1, 3, height, width], "mask": [1, 1, height, width]})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": _OPENVINO_TYPES[precision],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled = core.compile_model(graph, "CPU", settings)
    return lambda image, mask: torch.from_numpy(compiled([image.numpy(), mask.numpy()])[0])


def _onnx_runtime(file: bytes, height: int, width: int, precision: str) -> Complete:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for axis, size in (("batch", 1), ("height", height), ("width", width)):
        options.add_free_dimension_override_by_name(axis, size)
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def complete(image: Tensor, mask: Tensor) -> Tensor:
        (out,) = session.run(None, {"image": image.numpy(), "mask": mask.numpy()})
        return torch.from_numpy(out)

    return complete


def peers(
    model: Generator, height: int, width: int, precision: str
) -> dict[str, Callable[[], Complete]]:
    """Those that are installed, each made on demand. ONNX Runtime has only float32 on a CPU."""
    runtimes = {"openvino": _openvino}
    if precision == "float32":
        runtimes["onnxruntime"] = _onnx_runtime
    file = functools.cache(functools.partial(_exported, model))

    def make(name: str) -> Complete:
        return runtimes[name](file(), height, width, precision)

    return {
        name: functools.partial(make, name)
        for name in runtimes
        if importlib.util.find_spec(name) and importlib.util.find_spec("onnxscript")
    }
