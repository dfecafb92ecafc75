import contextlib
import threading

import pytest

import uffc_fast as uf
from serving import Client
from support import small_model
from uffc_fast.serve import server
from uffc_fast.serve.app import create_app
from uffc_fast.serve.limits import Limits


@pytest.fixture(scope="session")
def model():
    return small_model()


@pytest.fixture(scope="session")
def inpainter(model):
    return uf.Inpainter(model)


class Held:
    """An inpainter whose fills wait until they are let go, or raise `error` at their end."""

    def __init__(self, inpainter):
        self.inpainter, self.fills, self.error = inpainter, 0, None
        self.has_begun, self.may_end = threading.Event(), threading.Event()

    def fill(self, photo, hole):
        self.fills += 1
        self.inpainter.fill(photo, hole)
        if self.error:
            raise self.error
        self.has_begun.set()
        assert self.may_end.wait(120)


@pytest.fixture
def held(inpainter, serve):
    held = Held(inpainter)
    yield held
    held.may_end.set()


@pytest.fixture
def serve(inpainter):
    """Starts a real server on loopback, with any limits by name, and returns its client."""
    with contextlib.ExitStack() as stack:

        def start(inpainter=inpainter, given=None, token=None, **limits):
            app = create_app(inpainter, given=given, token=token, limits=Limits(**limits))
            running = server.create_server(app)
            listener = stack.enter_context(server.listen("127.0.0.1", 0))
            thread = threading.Thread(target=running.run, args=[[listener]])
            client = Client(listener.getsockname()[1])
            thread.start()
            stack.callback(thread.join)
            stack.callback(vars(running).update, should_exit=True, force_exit=True)
            return client

        yield start
