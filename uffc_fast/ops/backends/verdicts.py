"""What `auto`'s trials found, kept on disk for later processes."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
from pathlib import Path

import torch

from uffc_fast.files import atomic_write


class Verdicts:
    """A JSON file that maps each kind of call to its winner and the reason.

    A file that is missing or damaged counts as empty, and one that cannot be written is left alone.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.known = self._read()

    @classmethod
    def of(cls, device: torch.device) -> "Verdicts":
        """The verdicts for this card, these library versions and this very kernel code."""
        package = Path(__file__).parents[2]
        versions = [d.version for d in importlib.metadata.distributions(name="triton")]
        digest = hashlib.sha256(
            repr((torch.cuda.get_device_name(device), torch.__version__, versions)).encode()
        )
        for pattern in ("kernels/*.py", "ops/**/*.py", "_cuda*"):
            for source in sorted(package.glob(pattern)):
                digest.update(source.read_bytes())
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(os.environ.get("UFFC_CACHE") or caches / "uffc-fast")
        return cls(folder / f"verdicts-{digest.hexdigest()[:16]}.json")

    def _read(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def record(self, kind: str, winner: str, reason: str) -> None:
        """Add a verdict, beside any that other processes have written meanwhile."""
        self.known = {**self._read(), **self.known, kind: [winner, reason]}
        with contextlib.suppress(OSError), atomic_write(self.path) as temporary:
            temporary.write_text(json.dumps(self.known, indent=1))
