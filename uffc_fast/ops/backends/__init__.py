"""The implementations of the primitives, and the choice among them."""

from uffc_fast.ops.backends.selection import (
    BACKENDS,
    KERNEL_BACKENDS,
    current,
    graph_key,
    kernel_key,
    multiplies_on_cpu,
    primitives,
    substituted,
    tuning,
    use_backend,
)

__all__ = [
    "BACKENDS",
    "KERNEL_BACKENDS",
    "current",
    "graph_key",
    "kernel_key",
    "multiplies_on_cpu",
    "primitives",
    "substituted",
    "tuning",
    "use_backend",
]
