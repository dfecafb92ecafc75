"""One call of a primitive as a value, so that it can be sent to any back end."""

import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uffc_fast.ops.backends.protocol import Geometry, Primitives
from uffc_fast.ops.tensors import allows_tf32


@functools.cache
def _parameters(name: str) -> dict[str, object]:
    """A primitive's parameters in order, each with its default."""
    _, *parameters = inspect.signature(getattr(Primitives, name)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}


@dataclass(frozen=True)
class Call:
    """The name of a primitive, and all its arguments by name, in the protocol's order."""

    name: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, name: str, /, *args: object, **kwargs: object) -> "Call":
        """The call `primitives.name(*args, **kwargs)`."""
        parameters = _parameters(name)
        return cls(name, parameters | dict(zip(parameters, args, strict=False)) | kwargs)

    def on(self, primitives: object) -> Any:
        """Make the call on a back end, and return its result."""
        return getattr(primitives, self.name)(*self.arguments.values())

    @property
    def first(self) -> Tensor:
        """The first argument, which gives the device."""
        return next(iter(self.arguments.values()))

    @property
    def convolution(self) -> tuple[Tensor, Tensor, Geometry] | None:
        """A convolution's input, weight and geometry; None for any other primitive."""
        if "geometry" not in self.arguments:
            return None
        return self.arguments["x"], self.arguments["weight"], self.arguments["geometry"]

    @property
    def is_linear(self) -> bool:
        """Whether it is a linear layer's product."""
        return self.name.startswith("linear")

    @property
    def is_backward(self) -> bool:
        """Whether it computes gradients."""
        return self.name.endswith("_backward")

    def kind(self) -> tuple[Hashable, ...]:
        """What selects a kernel's code, and the size to within a factor of four."""
        size_class = self.first.numel().bit_length() // 2
        channels = self.first.shape[-1]
        kind: list[Hashable] = [self.name, size_class, allows_tf32(self.first), channels]
        if self.is_linear:
            kind.append(tuple(self.arguments["weight"].shape))
        epilogue = self.arguments.get("epilogue", ())
        for argument in (*self.arguments.values(), *epilogue):
            if isinstance(argument, Tensor):
                kind.append(argument.dtype)
            elif isinstance(argument, Geometry):
                kind.append((*argument, *self.arguments["weight"].shape))
            elif argument is None or isinstance(argument, bool | torch.dtype):
                kind.append(argument)
        return tuple(kind)


class Router:
    """Stands in for `Primitives`. A subclass is handed every call, in `route`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.route(Call.of(name, *args, **kwargs))

    def route(self, call: Call) -> Any:
        """Return what the primitive would."""
        raise NotImplementedError
