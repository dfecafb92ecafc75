"""The routes: the page, the calls that it makes, and IOPaint's."""

import functools
import re
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

import anyio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from uffc_fast.console import printable
from uffc_fast.data.pictures.sources import Upload
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.serve import formats, iopaint
from uffc_fast.serve.answers import HANDLERS, read_json
from uffc_fast.serve.desk import Desk
from uffc_fast.serve.document import Document, Download
from uffc_fast.serve.guard import ASSETS, Guard
from uffc_fast.serve.jobs import Jobs
from uffc_fast.serve.limits import Limits, Refusal
from uffc_fast.serve.paint import read_shapes

_PAGE = Path(__file__).with_name("page")
_LONGEST_NAME = 200
_LONGEST_REMARKS = 1000  # they travel in a header


def _shown_name(name: str) -> str:
    """A file's name without its folders, fit for a page, a header and a download."""
    return printable(re.split(r"[/\\]", name)[-1][-_LONGEST_NAME:]) or "photo"


def _attachment(download: Download) -> Response:
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(str(download.name), '')}",
        "X-Remarks": quote(printable(" ".join(download.remarks))[:_LONGEST_REMARKS]),
    }
    media_type = formats.MEDIA_TYPES[download.name.suffix]
    return Response(download.content, headers=headers, media_type=media_type)


class _Calls:
    """The endpoints. They run in the event loop, and hand all work on pixels to threads."""

    def __init__(
        self, inpainter: Inpainter, model_name: str | None, given: Upload | None, limits: Limits
    ) -> None:
        self._inpainter, self._model_name, self._given = inpainter, model_name, given
        self._limits, self._desk, self._jobs = limits, Desk(limits), Jobs(limits)
        self._tile_threads = anyio.CapacityLimiter(2)

    def _document(self, request: Request) -> Document:
        return self._desk.get(request.path_params["key"])

    def _kept(self, document: Document) -> Response:
        return JSONResponse(document.state() | {"key": self._desk.add(document)})

    async def page(self, _: Request) -> Response:
        return FileResponse(_PAGE / "index.html")

    async def about(self, _: Request) -> Response:
        model = self._model_name and _shown_name(self._model_name)
        has_photo = self._given is not None
        return JSONResponse({"model": model, "hasPhoto": has_photo, "maxBytes": self._limits.body})

    async def _open(self, request: Request, name: str, content: bytes | None = None) -> Response:
        def read(body: bytes) -> Document:
            return Document(Upload(_shown_name(name), content or body), self._limits)

        self._desk.check_room()
        return self._kept(await self._jobs.run(request, read, self._limits.body))

    async def open_sent(self, request: Request) -> Response:
        return await self._open(request, request.query_params.get("name", ""))

    async def open_given(self, request: Request) -> Response:
        if self._given is None:
            raise Refusal(HTTPStatus.NOT_FOUND, "the server was started without a photo")
        return await self._open(request, self._given.name, self._given.content)

    async def resume(self, request: Request) -> Response:
        """For a page that starts with a key: its photo after a reload, and otherwise a copy.

        A duplicated tab starts with the key of one that is still open. If they shared a photo,
        either could undo or close the other's fills.
        """
        key = request.path_params["key"]
        is_reload = self._desk.is_left(key)
        document = self._desk.get(key)
        if is_reload:  # in its turn, since a fill may still be running
            state = await self._jobs.run(request, lambda _: document.state())
            return JSONResponse(state | {"key": key})
        self._desk.check_room(document.width * document.height)
        return self._kept(await self._jobs.run(request, lambda _: document.copy()))

    async def state(self, request: Request) -> Response:
        return JSONResponse(self._document(request).state())

    async def close(self, request: Request) -> Response:
        self._desk.close(request.path_params["key"])
        return JSONResponse({})

    async def leave(self, request: Request) -> Response:
        self._desk.leave(request.path_params["key"])
        return JSONResponse({})

    async def tile(self, request: Request) -> Response:
        preview = self._document(request).previews.get(request.path_params["layer"])
        if preview is None:
            raise Refusal(
                HTTPStatus.NOT_FOUND, "a tile is of the `current` or the `original` photo"
            )
        place = [request.path_params[name] for name in ("level", "column", "row")]
        content, media_type = await anyio.to_thread.run_sync(
            preview.tile, *place, limiter=self._tile_threads
        )
        return Response(content, media_type=media_type)

    async def fill(self, request: Request) -> Response:
        document = self._document(request)

        def work(body: bytes) -> Response:
            return JSONResponse(document.fill(self._inpainter, read_shapes(read_json(body))))

        return await self._jobs.run(request, work, self._limits.paint_body)

    async def undo(self, request: Request) -> Response:
        document = self._document(request)
        return JSONResponse(await self._jobs.run(request, lambda _: document.undo()))

    async def redo(self, request: Request) -> Response:
        document = self._document(request)
        return JSONResponse(await self._jobs.run(request, lambda _: document.redo()))

    async def result(self, request: Request) -> Response:
        document, kind = self._document(request), request.path_params["kind"]
        return _attachment(await self._jobs.run(request, lambda _: document.result(kind)))

    async def mask(self, request: Request) -> Response:
        document = self._document(request)

        def work(body: bytes) -> Response:
            return _attachment(document.mask(read_shapes(read_json(body))))

        return await self._jobs.run(request, work, self._limits.paint_body)

    async def inpaint(self, request: Request) -> Response:
        work = functools.partial(iopaint.inpaint, self._inpainter)
        return await self._jobs.run(request, work, self._limits.body)


def create_app(
    inpainter: Inpainter,
    *,
    model_name: str | None = None,
    given: Upload | None = None,
    token: str | None = None,
    limits: Limits | None = None,
) -> ASGIApp:
    """The whole server, but for its socket.

    Args:
        inpainter: fills every hole.
        model_name: what the page calls its model, if it has one.
        given: the photo that each new page starts with.
        token: what every request must carry. Without one, only loopback's names are answered.
        limits: in place of the usual ones.
    """
    calls = _Calls(inpainter, model_name, given, limits or Limits())
    photo = "/api/photos/{key}"
    routes = [
        Route("/", calls.page),
        Mount(ASSETS, StaticFiles(directory=_PAGE)),
        Route("/api/v1/inpaint", calls.inpaint, methods=["POST"]),
        Route("/api/about", calls.about),
        Route("/api/given", calls.open_given, methods=["POST"]),
        Route("/api/photos", calls.open_sent, methods=["POST"]),
        Route(photo, calls.state),
        Route(photo, calls.close, methods=["DELETE"]),
        Route(photo + "/resume", calls.resume, methods=["POST"]),
        Route(photo + "/leave", calls.leave, methods=["POST"]),
        Route(photo + "/tiles/{layer}/{level:int}/{column:int}/{row:int}", calls.tile),
        Route(photo + "/fill", calls.fill, methods=["POST"]),
        Route(photo + "/undo", calls.undo, methods=["POST"]),
        Route(photo + "/redo", calls.redo, methods=["POST"]),
        Route(photo + "/result.{kind}", calls.result),
        Route(photo + "/mask", calls.mask, methods=["POST"]),
    ]
    return Guard(Starlette(routes=routes, exception_handlers=HANDLERS), token)
