"""Who may use the server: its own page and programs, but no other site; and who has the token."""

import ipaddress
import secrets
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from uffc_fast.serve.answers import failure
from uffc_fast.serve.limits import Refusal

ASSETS = "/page"  # the page's scripts and styles, which are the same for everyone
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # no tile of a photo is left on the disk
}


def is_loopback(name: str) -> bool:
    """Whether a host's name or address can only mean this machine. Nothing is looked up."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"


def _name_in(host: str) -> str:
    """A Host header without its port, which a tunnel may have changed."""
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdigit() else host).removeprefix("[").removesuffix("]")


def _check_site(request: Request, needs_token: bool) -> None:
    host = request.headers.get("host", "")
    # Any site can point a name of its own at this machine, but that gives it no token.
    if not needs_token and not is_loopback(_name_in(host)):
        message = "this server answers to localhost only; for another name, start it with --token"
        raise Refusal(HTTPStatus.FORBIDDEN, message)
    origin = request.headers.get("origin")
    is_link = request.scope["path"] == "/" and request.headers.get("sec-fetch-dest") == "document"
    is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if origin not in (None, f"http://{host}", f"https://{host}") or (is_foreign and not is_link):
        raise Refusal(HTTPStatus.FORBIDDEN, "another site's page may not use this server")


def _check_token(request: Request, token: str) -> None:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = bearer if scheme.lower() == "bearer" else request.query_params.get("token", "")
    if not secrets.compare_digest(given.encode(), token.encode()):
        message = "this server needs its token: use the whole address that `uffc serve` printed"
        raise Refusal(HTTPStatus.UNAUTHORIZED, message)


class Guard:
    """Turns requests away before `app` sees them, and keeps its answers from other sites."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request, app = Request(scope), self._app
        try:
            _check_site(request, self._token is not None)
            if self._token is not None and not scope["path"].startswith(f"{ASSETS}/"):
                _check_token(request, self._token)
        except Refusal as refusal:
            app = failure(refusal.status, refusal)
        await app(scope, receive, send_guarded)
