"""The queue of requests that decode, fill or encode. They run one at a time, on one thread."""

import asyncio
import contextlib
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from uffc_fast.serve.limits import MIB, Limits, Refusal

Result = TypeVar("Result")


def _busy(reason: str) -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"the server is busy: {reason}; try again soon")


class Jobs:
    """A request is counted before its body is read, so one over a limit costs no time or memory."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._bytes_of: dict[Request, int] = {}  # for each request that has a place
        self._turn = asyncio.Lock()
        self._worker = ThreadPoolExecutor(1, "uffc-serve")

    @contextlib.contextmanager
    def _place(self, request: Request) -> Iterator[None]:
        if len(self._bytes_of) >= self._limits.jobs:
            raise _busy(f"{self._limits.jobs} requests are waiting")
        self._bytes_of[request] = 0
        try:
            yield
        finally:
            del self._bytes_of[request]

    def _reserve(self, request: Request, size: int, most: int) -> None:
        if size > most:
            message = f"the request is over the limit of {most / MIB:g} MiB"
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        self._bytes_of[request] = max(size, self._bytes_of[request])
        if sum(self._bytes_of.values()) > self._limits.all_bodies:
            raise _busy(f"over {self._limits.all_bodies / MIB:g} MiB would be waiting")

    async def _body(self, request: Request, most: int) -> bytes:
        self._reserve(request, int(request.headers.get("content-length", 0)), most)
        body, chunks = io.BytesIO(), request.stream()
        try:
            while chunk := await asyncio.wait_for(anext(chunks), self._limits.stall_seconds):
                self._reserve(request, body.tell() + len(chunk), most)  # it may state no length
                body.write(chunk)
        except TimeoutError:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "the request stopped arriving") from None
        return body.getvalue()

    async def run(self, request: Request, work: Callable[[bytes], Result], most: int = 0) -> Result:
        """Call `work` in its turn on the request's body, which may have up to `most` bytes.

        Raises `Refusal` at a limit, and `ClientDisconnect` if the client has left by then.
        """
        with self._place(request):
            body = await self._body(request, most)
            async with self._turn:
                if await request.is_disconnected():
                    raise ClientDisconnect
                return await asyncio.wrap_future(self._worker.submit(work, body))
