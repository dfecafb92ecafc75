"""The photos that are open, each under a key that only its page knows."""

import math
import secrets
import time
from http import HTTPStatus

from uffc_fast.serve.document import Document
from uffc_fast.serve.limits import Limits, Refusal

_LEFT = -math.inf  # in place of when a page was last heard from


class Desk:
    """A photo is closed unasked only if its page has gone."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._documents: dict[str, Document] = {}
        self._heard_at: dict[str, float] = {}

    def _fits(self, keys: list[str], pixels: int) -> bool:
        used = sum(self._documents[key].width * self._documents[key].height for key in keys)
        return len(keys) < self._limits.photos and used + pixels <= self._limits.pixels

    def check_room(self, pixels: int = 1) -> None:
        """Raise `Refusal` if photos in use leave no room for one of this many pixels."""
        since = time.monotonic() - self._limits.idle_seconds
        if not self._fits([key for key, at in self._heard_at.items() if at > since], pixels):
            raise Refusal(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"the server holds up to {self._limits.photos} photos and "
                f"{self._limits.pixels / 1e6:g} megapixels; close another tab first",
            )

    def add(self, document: Document) -> str:
        """Keep `document` and return its key. Raises as `check_room` does."""
        pixels = document.width * document.height
        self.check_room(pixels)
        while not self._fits(list(self._documents), pixels):
            self.close(min(self._heard_at, key=self._heard_at.__getitem__))
        key = secrets.token_urlsafe(16)
        self._documents[key], self._heard_at[key] = document, time.monotonic()
        return key

    def get(self, key: str) -> Document:
        """Also notes that its page is still there. Raises `Refusal` if it is not open."""
        if key not in self._documents:
            raise Refusal(
                HTTPStatus.NOT_FOUND, "the server no longer has this photo; open it again"
            )
        self._heard_at[key] = time.monotonic()
        return self._documents[key]

    def is_left(self, key: str) -> bool:
        """Whether it is open, and its page has said that it is gone."""
        return self._heard_at.get(key) == _LEFT

    def leave(self, key: str) -> None:
        """Its page is gone, but may only be reloading: the latest few of those are kept."""
        self.get(key)
        del self._heard_at[key]  # so that it goes to the end
        self._heard_at[key] = _LEFT
        left = [other for other, at in self._heard_at.items() if at == _LEFT]
        for earlier in left[: -self._limits.left_photos]:
            self.close(earlier)

    def close(self, key: str) -> None:
        """Forget a photo and its fills."""
        self.get(key)
        del self._documents[key], self._heard_at[key]
