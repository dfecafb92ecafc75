"""JSON in a request, and errors as answers that the page and IOPaint's clients can both show."""

import json
from http import HTTPStatus
from typing import Any

import torch
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from uffc_fast.console import printable
from uffc_fast.errors import UffcError
from uffc_fast.hardware import is_out_of_memory
from uffc_fast.serve.limits import Refusal

_ADVICE = {
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
}


def read_json(body: bytes) -> Any:
    """Raises `Refusal` if `body` is not JSON."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "the request is not JSON") from None


def failure(status: HTTPStatus, message: object) -> JSONResponse:
    """With IOPaint's keys: its own page shows `errors`, and other clients `detail`."""
    text = printable(message)
    content = {"error": status.phrase, "detail": text, "body": "", "errors": text}
    return JSONResponse(content, status, _ADVICE.get(status))


async def _answer(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, Refusal):
        return failure(error.status, error)
    if isinstance(error, HTTPException):
        return failure(HTTPStatus(error.status_code), error.detail)
    if isinstance(error, UffcError | ClientDisconnect):
        return failure(HTTPStatus.BAD_REQUEST, error)
    if is_out_of_memory(error):
        return failure(HTTPStatus.INSUFFICIENT_STORAGE, "the server is out of memory")
    return failure(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed; its terminal says why")


# Starlette logs the traceback of what only `Exception` catches.
HANDLERS = dict.fromkeys(
    (UffcError, HTTPException, ClientDisconnect, MemoryError, torch.OutOfMemoryError, Exception),
    _answer,
)
