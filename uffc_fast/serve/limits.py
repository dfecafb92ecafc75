"""How much the server takes on, and how it says no."""

from dataclasses import dataclass
from http import HTTPStatus

from uffc_fast.errors import UffcError

MIB = 1 << 20


@dataclass(frozen=True)
class Limits:
    """Each is well above real use. docs/page.md states them."""

    body: int = 512 * MIB  # a photo, or a call of IOPaint's API
    paint_body: int = 4 * MIB
    all_bodies: int = 1024 * MIB  # of the requests that are arriving or waiting
    stall_seconds: float = 30  # that a body may pause for
    jobs: int = 32  # the one that runs, and those that wait for it
    connections: int = 512
    photos: int = 32
    pixels: int = 400_000_000  # in all open photos
    left_photos: int = 4  # kept after their pages have gone, in case those come back
    idle_seconds: float = 1800  # without a word from its page, after which a photo may be closed
    history: int = 100  # fills of one photo
    history_bytes: int = 256 * MIB


class Refusal(UffcError):
    """A request is turned down, with this HTTP `status`."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status
