"""The `torch` back end on a CPU, with the passes of csrc/cpu where they were built."""

from uffc_fast.ops.backends.cpu.primitives import CpuPrimitives

CPU = CpuPrimitives()
