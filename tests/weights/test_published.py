"""`big-lama` by name, from a server on loopback."""

import http.server
import os
import threading

import pytest
import torch

import uffc_fast as uf
from support import FIXTURES, TOY, as_flags, publish_as_big_lama, uffc
from uffc_fast.weights import published

LAMA = FIXTURES / "lama_tiny.weights.safetensors"
CONTENT = LAMA.read_bytes()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if self.path == "/big-lama.pt":  # as a release's address does
            self.send_response(302)
            self.send_header("Location", "/stored")
            self.end_headers()
            return
        self.send_response(server.status)
        self.send_header("Content-Length", str(max(len(CONTENT), len(server.content))))
        self.end_headers()
        self.wfile.write(server.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.content = [], 200, CONTENT
        server.url = f"http://127.0.0.1:{server.server_port}/big-lama.pt"
        server.cached = publish_as_big_lama(LAMA, tmp_path, monkeypatch, server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_no_test_can_reach_the_real_address():
    for model in published.MODELS.values():
        assert os.environ[model.url_variable].startswith("file:")


def test_it_is_fetched_once_for_every_command(server, photos, tmp_path, capsys):
    torch.testing.assert_close(uf.load("big-lama").state_dict(), uf.load(LAMA).state_dict())
    assert "big-lama.pt, MiB" in capsys.readouterr().err
    assert server.cached == tmp_path / "torch" / "hub" / "checkpoints" / "big-lama.pt"
    assert list(server.cached.parent.iterdir()) == [server.cached]

    toy = as_flags({k: v for k, v in TOY.items() if not k.startswith("model.")} | {"steps": 1})
    assert (
        uffc("train", photos, "--out", "run", "--init", "big-lama", "--preset", "tiny", *toy) == 0
    )
    assert uffc("evaluate", photos, "--model", "big-lama", "--size", 32, "--metric", "psnr") == 0
    assert uffc("export", "big-lama", "lama.safetensors") == 0
    assert "one of the inputs" in uffc("export", "big-lama", server.cached)
    assert server.requests == ["/big-lama.pt", "/stored"]


@pytest.mark.parametrize(
    ("status", "content", "cause"),
    [
        (200, CONTENT[:-1] + b"x", "another SHA-256"),
        (200, CONTENT + b"x", "another SHA-256"),
        (200, CONTENT[:1000], "ended after 1,000"),
        (404, b"", "404"),
    ],
    ids=["changed", "longer", "cut", "missing"],
)
def test_a_bad_download_leaves_nothing_and_the_next_works(server, status, content, cause):
    server.status, server.content = status, content
    message = uffc("export", "big-lama", "lama.safetensors")
    assert cause in message and server.url in message and str(server.cached) in message
    assert not list(server.cached.parent.iterdir())
    server.status, server.content = 200, CONTENT
    assert uf.load("big-lama").config.unit == "ffc"


def test_with_no_network_the_message_gives_the_address_and_the_place(server, monkeypatch):
    def unreachable(*_):
        raise OSError("Network is unreachable")

    monkeypatch.setattr("socket.create_connection", unreachable)
    with pytest.raises(uf.InputError, match=f"unreachable.*{server.url}.*{server.cached}"):
        uf.load("big-lama")
    assert not list(server.cached.parent.iterdir())


def test_another_file_in_its_place_is_neither_used_nor_replaced(server):
    server.cached.parent.mkdir(parents=True)
    server.cached.write_bytes(CONTENT[:-1] + b"x")
    with pytest.raises(uf.InputError, match="not the published big-lama"):
        uf.load("big-lama")
    assert server.cached.read_bytes().endswith(b"x") and not server.requests


def test_a_folder_of_that_name_comes_first(server, tmp_path):
    uf.save(uf.create_model("tiny", width=2), tmp_path / "big-lama" / "model.safetensors")
    assert uf.load("big-lama").config.unit == "uffc" and not server.requests


def test_a_missing_big_lama_pt_points_to_the_name(server):
    with pytest.raises(uf.InputError, match=r"no such file.*name big-lama"):
        uf.load("big-lama.pt")
    assert not server.requests
