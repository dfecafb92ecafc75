"""Starting the server: its first photo, its token, its socket, and the address that reaches it."""

import re
import secrets
import socket
from pathlib import Path
from urllib.parse import urlencode

import uvicorn
from starlette.types import ASGIApp

from uffc_fast.data.pictures.reading import read_photo
from uffc_fast.data.pictures.sources import Upload
from uffc_fast.errors import InputError
from uffc_fast.serve.guard import is_loopback
from uffc_fast.serve.limits import Limits


def given_photo(path: Path) -> Upload:
    """The only file that the server reads. Raises `InputError` now if a page could not open it."""
    read_photo(path)
    return Upload(path.name, path.read_bytes())


def token_for(host: str, chosen: str | None) -> str | None:
    """The `chosen` token, or a random one if other machines can reach `host`.

    Raises `InputError` for a token that is easily guessed, or that a header cannot carry.
    """
    if chosen is None:
        return None if is_loopback(host) else secrets.token_urlsafe(24)
    if not re.fullmatch(r"[!-~]{12,}", chosen):
        raise InputError("a token needs 12 or more ASCII characters, and no spaces")
    return chosen


def listen(host: str, port: int) -> socket.socket:
    """With port 0 the system chooses one. Raises `InputError` if the address cannot be had."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        raise InputError(
            f"cannot listen on {host}:{port}: {error}; see --host and --port"
        ) from None
    # Connections inherit it. Without it, each answer's body waits 40 ms behind its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def page_url(address: tuple[str, int], token: str | None) -> str:
    """The page's address, for a server that is bound to `address`, as its socket gives that."""
    host, port = address[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    name = f"[{host}]" if ":" in host else host
    return f"http://{name}:{port}/" + (f"?{urlencode({'token': token})}" if token else "")


def create_server(app: ASGIApp) -> uvicorn.Server:
    """Its `run([listener])` serves until it is interrupted."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # an address may hold the token
        proxy_headers=False,
        server_header=False,
        limit_concurrency=Limits.connections,
    )
    return uvicorn.Server(config)
