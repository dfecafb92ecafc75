"""`uffc serve`."""

import contextlib
import importlib.util
import threading
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from uffc_fast.cli.options import Backend, Device, Mae, Precision, load_model
from uffc_fast.errors import InputError


def serve(
    photo: Annotated[
        Path | None, typer.Argument(help="The photo that the page opens with.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="big-lama, or a file, folder or Hugging Face repository. It needs none."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8080,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Beyond loopback, requests need a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(envvar="UFFC_TOKEN", help="In place of a random one.")
    ] = None,
    browse: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
    precision: Precision = None,
    backend: Backend = None,
    device: Device = None,
    mae: Mae = None,
) -> None:
    """Serve a page on which you paint over things to remove them, and IOPaint's API."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise InputError("the page needs the `serve` extra: pip install starlette uvicorn")

    from uffc_fast import use_backend
    from uffc_fast.hardware import announce, pick_device
    from uffc_fast.inference.inpainter import Inpainter
    from uffc_fast.serve import server
    from uffc_fast.serve.app import create_app

    if mae is not None and model is None:
        raise InputError("--mae has no effect without --model")
    chosen, token = pick_device(device), server.token_for(host, token)
    given = None if photo is None else server.given_photo(photo)
    with server.listen(host, port) as listener, use_backend(backend or "auto"):
        announce(chosen)
        inpainter = Inpainter(
            None if model is None else load_model(model, mae, chosen),
            precision=precision,
            device=device if model is None else None,
        )
        app = create_app(inpainter, model_name=model, given=given, token=token)
        url = server.page_url(listener.getsockname(), token)
        print(f"The page is at {url} (Ctrl+C stops it)", flush=True)
        if browse:  # in a thread, since some browsers do not return until they are closed
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            server.create_server(app).run([listener])
