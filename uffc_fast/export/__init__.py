"""Writing a model for other programs. Calling this package, as `uf.export`, is `files.export`."""

import sys
import types
from typing import Any

PRODUCER = "uffc-fast"  # each export states it, which tells it from a model that must be kept


class _Callable(types.ModuleType):
    """The package and the public function have one name, and importing either would bind it."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        from uffc_fast.export.files import export

        export(*args, **kwargs)


sys.modules[__name__].__class__ = _Callable
