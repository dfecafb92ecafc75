"""A frozen ResNet (He et al., 2016), dilated to output stride 8, with BatchNorm folded away."""

import itertools
from collections.abc import Mapping
from typing import cast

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
    def __init__(
        self, state: State, name: str, stride: int, first_dilation: int, dilation: int
    ) -> None:
        """`first_dilation` is the strided 3x3 convolution's; `dilation`, any later one's."""
        super().__init__()

        def conv(number: int, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
            return _folded(state, f"{name}.conv{number}", f"{name}.bn{number}", stride, dilation)

        if f"{name}.conv3.weight" in state:  # a bottleneck
            self.convs = nn.ModuleList([conv(1), conv(2, stride, first_dilation), conv(3)])
        else:
            self.convs = nn.ModuleList([conv(1, stride, first_dilation), conv(2, 1, dilation)])
        self.shortcut = None
        if f"{name}.downsample.0.weight" in state:
            self.shortcut = _folded(state, f"{name}.downsample.0", f"{name}.downsample.1", stride)

    def layers(self) -> ops.FrozenBlock:
        return ops.FrozenBlock(cast(list[nn.Conv2d], list(self.convs)), self.shortcut)


class _Stage(nn.Sequential):
    def _layers(self) -> list[ops.FrozenBlock]:
        return [cast(_Block, block).layers() for block in self]

    def forward(self, x: Tensor) -> Tensor:
        return ops.frozen_blocks(x, self._layers())

    def compare(self, x: Tensor, target: Tensor) -> ops.Compared:
        return ops.frozen_comparison(x, target, self._layers())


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
            blocks = [_Block(state, f"layer{stage}.0", stride, before, dilation)]
            for i in itertools.count(1):
                if f"layer{stage}.{i}.conv1.weight" not in state:
                    break
                blocks.append(_Block(state, f"layer{stage}.{i}", 1, dilation, dilation))
            self.stages.append(_Stage(*blocks))
            before = dilation

    def stem_features(self, image: Tensor) -> Tensor:
        """What the first stage takes, from a normalised image."""
        dtype = cast(nn.Conv2d, self.stem[0]).weight.dtype
        x = image.to(dtype, memory_format=torch.channels_last)
        stem = ops.FrozenBlock(cast(list[nn.Conv2d], list(self.stem)), is_residual=False)
        return F.max_pool2d(ops.frozen_blocks(x, [stem]), kernel_size=3, stride=2, padding=1)

    def comparisons(self) -> list[ops.Comparison]:
        """One for each stage in turn."""
        return [cast(_Stage, stage).compare for stage in self.stages]

    def forward(self, image: Tensor) -> list[Tensor]:
        """The four stages' features of a normalised image."""
        x, features = self.stem_features(image), []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features


def resnet50_shapes(width: int = 64, depths: tuple[int, ...] = (3, 4, 6, 3)) -> dict[str, Tensor]:
    """A random state dict with ResNet-50's keys and shapes, for measuring time and memory."""
    state = {}

    def add(conv: str, norm: str, inputs: int, outputs: int, kernel: int) -> None:
        deviation = 1 / (kernel * inputs**0.5)
        state[f"{conv}.weight"] = torch.randn(outputs, inputs, kernel, kernel) * deviation
        state.update({f"{norm}.{k}": torch.ones(outputs) for k in ("weight", "running_var")})
        state.update({f"{norm}.{k}": torch.zeros(outputs) for k in ("bias", "running_mean")})

    add("conv1", "bn1", 3, width, 7)
    inputs = width
    for stage, depth in enumerate(depths):
        narrow = width << stage
        shortcut = f"layer{stage + 1}.0.downsample"
        add(f"{shortcut}.0", f"{shortcut}.1", inputs, 4 * narrow, 1)
        for block in range(depth):
            name = f"layer{stage + 1}.{block}"
            add(f"{name}.conv1", f"{name}.bn1", inputs, narrow, kernel=1)
            add(f"{name}.conv2", f"{name}.bn2", narrow, narrow, kernel=3)
            add(f"{name}.conv3", f"{name}.bn3", narrow, 4 * narrow, kernel=1)
            inputs = 4 * narrow
    return state
