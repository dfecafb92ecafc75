"""LaMa's PatchGAN discriminator."""

import itertools
from typing import cast

import torch
from torch import Tensor, nn

from uffc_fast.ops import conv_norm_leaky_relu, penalised_convolve
from uffc_fast.ops.tensors import compute_dtype


class Discriminator(nn.Module):
    """Always normalises by the batch, so it keeps no running statistics. Keys are LaMa's."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.width = width
        widths = [3, *(min(width << i, 512) for i in range(5))]
        for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            norm = [nn.BatchNorm2d(outputs, track_running_stats=False)] if i else []
            conv = nn.Conv2d(inputs, outputs, 4, stride=2 if i < 4 else 1, padding=2)
            self.add_module(f"model{i}", nn.Sequential(conv, *norm, nn.LeakyReLU(0.2, True)))
        self.model5 = nn.Sequential(nn.Conv2d(widths[-1], 1, 4, padding=2))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and the five activations before them."""
        x, features = image.to(compute_dtype(image), memory_format=torch.channels_last), []
        for stage in self.children():
            x = conv_norm_leaky_relu(x, cast(nn.Sequential, stage))
            features.append(x)
        return features[-1], features[:-1]

    def logits_for_r1(self, image: Tensor) -> Tensor:
        """The same logits, with a second derivative that stays cheap on large images."""
        x = image.contiguous(memory_format=torch.channels_last)
        for stage in self.children():
            for layer in stage.children():
                x = penalised_convolve(x, layer) if isinstance(layer, nn.Conv2d) else layer(x)
        return x
