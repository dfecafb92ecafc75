"""Where a picture is read from: a file on disk, or one that was sent and is only in memory."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Upload:
    """A file in memory, with as much of `Path`'s interface as the readers use."""

    name: str  # for messages; nothing of this name is ever opened
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        """The end of its name, with the dot."""
        return Path(self.name).suffix

    def open(self, mode: Literal["rb"]) -> io.BytesIO:
        """A stream of its content."""
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        """All of its content."""
        return self.content


Source = Path | Upload


def for_decoder(source: Source) -> Path | io.BytesIO:
    """`source` as Pillow and tifffile take it. They close a file that they opened themselves."""
    return source if isinstance(source, Path) else source.open("rb")
