"""The operations that the models are made of, each on the back end in force."""

from uffc_fast.ops.aggregate import aggregate
from uffc_fast.ops.backends import use_backend
from uffc_fast.ops.batchnorm import Activation, Origin, norm_relu, value
from uffc_fast.ops.convolution import conv_norm_leaky_relu, conv_norm_relu, convolve, pair_norm_relu
from uffc_fast.ops.distance import squared_distance
from uffc_fast.ops.ffc import ffc_unit
from uffc_fast.ops.frozen import (
    Compared,
    Comparison,
    FrozenBlock,
    frozen_blocks,
    frozen_chain,
    frozen_comparison,
    frozen_convolve,
)
from uffc_fast.ops.linear import frozen_linear, frozen_linear_parts
from uffc_fast.ops.penalty import penalised_convolve
from uffc_fast.ops.recompute import recomputed
from uffc_fast.ops.reference import UnitWeights
from uffc_fast.ops.uffc import unbiased_unit

__all__ = [
    "Activation",
    "Compared",
    "Comparison",
    "FrozenBlock",
    "Origin",
    "UnitWeights",
    "aggregate",
    "conv_norm_leaky_relu",
    "conv_norm_relu",
    "convolve",
    "ffc_unit",
    "frozen_blocks",
    "frozen_chain",
    "frozen_comparison",
    "frozen_convolve",
    "frozen_linear",
    "frozen_linear_parts",
    "norm_relu",
    "pair_norm_relu",
    "penalised_convolve",
    "recomputed",
    "squared_distance",
    "unbiased_unit",
    "use_backend",
    "value",
]
