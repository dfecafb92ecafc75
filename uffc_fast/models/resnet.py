"""A frozen ResNet (He et al., 2016), dilated to output stride 8, with BatchNorm folded away."""

import itertools
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast import ops

State = Mapping[str, Tensor]


def _folded(state: State, conv: str, norm: str, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    weight = state[f"{conv}.weight"].float()
    scale = state[f"{norm}.weight"] * (state[f"{norm}.running_var"].float() + 1e-5).rsqrt()
    outputs, inputs, kernel, _ = weight.shape
    dilation = dilation if kernel > 1 else 1
    layer = nn.Conv2d(
        inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, device="meta"
    )
    weight = (weight * scale[:, None, None, None]).contiguous(memory_format=torch.channels_last)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale
    layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


class _Block(nn.Module):
    def __init__(self, state: State, name: str, stride: int, dilations: tuple[int, int]) -> None:
        """`dilations` are for the strided 3x3 convolution and for any that follows it."""
        super().__init__()
        bottleneck = f"{name}.conv3.weight" in state
        first = (stride, dilations[0])
        plan = [(1, 1), first, (1, 1)] if bottleneck else [first, (1, dilations[1])]
        self.convs = nn.ModuleList(
            _folded(state, f"{name}.conv{i}", f"{name}.bn{i}", *geometry)
            for i, geometry in enumerate(plan, 1)
        )
        self.shortcut = None
        if f"{name}.downsample.0.weight" in state:
            self.shortcut = _folded(state, f"{name}.downsample.0", f"{name}.downsample.1", stride)

    def forward(self, x: Tensor) -> Tensor:
        skip = x if self.shortcut is None else ops.frozen_convolve(x, self.shortcut, relu=False)
        for conv in self.convs:
            assert isinstance(conv, nn.Conv2d)
            x = ops.frozen_convolve(x, conv, residual=skip if conv is self.convs[-1] else None)
        return x


class FrozenResNet(nn.Module):
    """Built from a state dict with torchvision's keys, or with the ADE20K encoder's deep stem."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.scale = 1.0  # of its distances; see `load_resnet`
        stem = [1, 2, 3] if "conv3.weight" in state else [1]
        self.stem = nn.ModuleList(
            _folded(state, f"conv{i}", f"bn{i}", 2 if i == 1 else 1) for i in stem
        )
        self.stages = nn.ModuleList()
        before = 1
        for stage, (stride, dilation) in enumerate([(1, 1), (2, 1), (1, 2), (1, 4)], 1):
            blocks = [_Block(state, f"layer{stage}.0", stride, (before, dilation))]
            for i in itertools.count(1):
                if f"layer{stage}.{i}.conv1.weight" not in state:
                    break
                blocks.append(_Block(state, f"layer{stage}.{i}", 1, (dilation, dilation)))
            self.stages.append(nn.Sequential(*blocks))
            before = dilation

    def forward(self, image: Tensor) -> list[Tensor]:
        """The four stages' features of a normalised image."""
        x = image.contiguous(memory_format=torch.channels_last)
        for conv in self.stem:
            assert isinstance(conv, nn.Conv2d)
            x = ops.frozen_convolve(x, conv)
        x, features = F.max_pool2d(x, 3, 2, 1), []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features


def resnet50_shapes(width: int = 64, depths: tuple[int, ...] = (3, 4, 6, 3)) -> dict[str, Tensor]:
    """A random state dict with ResNet-50's keys and shapes, for measuring time and memory."""
    state = {}

    def add(conv: str, norm: str, inputs: int, outputs: int, kernel: int) -> None:
        state[f"{conv}.weight"] = torch.randn(outputs, inputs, kernel, kernel) / (
            kernel * inputs**0.5
        )
        state.update({f"{norm}.{k}": torch.ones(outputs) for k in ("weight", "running_var")})
        state.update({f"{norm}.{k}": torch.zeros(outputs) for k in ("bias", "running_mean")})

    add("conv1", "bn1", 3, width, 7)
    inputs = width
    for stage, depth in enumerate(depths):
        inner = width << stage
        shortcut = f"layer{stage + 1}.0.downsample"
        add(f"{shortcut}.0", f"{shortcut}.1", inputs, 4 * inner, 1)
        for block in range(depth):
            name = f"layer{stage + 1}.{block}"
            for i, sizes in enumerate(
                [(inputs, inner, 1), (inner, inner, 3), (inner, 4 * inner, 1)], 1
            ):
                add(f"{name}.conv{i}", f"{name}.bn{i}", *sizes)
            inputs = 4 * inner
    return state
