"""Who is answered, and with which files. Every request goes to the test's own server."""

import signal
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest

import uffc_fast as uf
from serving import Client, encoded, rectangle
from support import ROOT, picture, uffc
from uffc_fast.serve import server

PHOTO = encoded(picture(56, 48))
TOKEN = "a-long-enough-token"


def test_only_loopbacks_names_are_answered(serve):
    client = serve()
    for host in (f"localhost:{client.port}", "127.0.0.1", "[::1]:9000", "[::1]", "LOCALHOST"):
        assert client.get("/", {"Host": host}).status == 200, host
    for host in ("site.test", "localhost.site.test:80", "127.0.0.1.site.test", "a@localhost", ""):
        for path in ("/", "/api/about", "/page/main.js"):
            assert client.get(path, {"Host": host}).status == 403, host


def test_another_sites_page_is_refused_but_may_link(serve):
    client = serve()
    assert client.post("/api/photos", PHOTO, {"Origin": client.url[:-1]}).status == 200
    foreign = [{"Origin": o} for o in ("http://site.test", "null", "http://127.0.0.1:1")]
    foreign += [{"Sec-Fetch-Site": site} for site in ("cross-site", "same-site")]
    for headers in foreign:
        for answer in (client.post("/api/photos", PHOTO, headers), client.get("/", headers)):
            assert answer.status == 403 and "Access-Control-Allow-Origin" not in answer.headers
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert "frame-ancestors 'none'" in client.get("/", link).headers["Content-Security-Policy"]
    assert (client.get("/", link).status, client.get("/api/about", link).status) == (200, 403)


def test_beyond_loopback_there_is_always_a_token():
    assert {server.token_for(host, None) for host in ("127.0.0.1", "::1", "localhost")} == {None}
    hosts = ("0.0.0.0", "::", "", "0", "192.0.2.7", "box.test")  # none is bound or reached
    assert len({server.token_for(host, None) for host in hosts} - {None}) == len(hosts)
    for weak in ("", "short", "with a space in it", "é" * 20):
        with pytest.raises(uf.InputError, match="12 or more"):
            server.token_for("0.0.0.0", weak)


def test_the_command_asks_for_the_token_that_it_prints(monkeypatch, capsys):
    """Told to listen everywhere, it is handed a socket on loopback."""
    listen, create_server, statuses = server.listen, server.create_server, []

    class Brief:
        def __init__(self, app):
            self.running = create_server(app)

        def run(self, listeners):
            url = urlsplit(capsys.readouterr().out.split()[4])
            thread = threading.Thread(target=self.running.run, args=[listeners])
            thread.start()
            try:
                statuses.extend(Client(url.port).get(p).status for p in ("/", f"/?{url.query}"))
            finally:
                self.running.should_exit = True
                thread.join()

    monkeypatch.setattr(server, "listen", lambda *_: listen("127.0.0.1", 0))
    monkeypatch.setattr(server, "create_server", Brief)
    assert uffc("serve", "--host", "0.0.0.0") == 0
    assert statuses == [401, 200]


def test_a_token_is_needed_for_all_but_the_pages_own_files(serve):
    client = serve(token=TOKEN)
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    key = client.post("/api/photos", PHOTO, bearer).json["key"]
    for path in ("/", "/api/about", f"/api/photos/{key}/result.png"):
        assert client.get(path, bearer | {"Host": "box.test"}).status == 200
        assert client.get(f"{path}?token={TOKEN}").status == 200
        assert client.get(path, bearer | {"Origin": "http://site.test"}).status == 403
        for query in ("", "?token=", f"?token={TOKEN}x", "?token=%C3%A9"):
            assert client.get(path + query).status == 401
    assert client.post("/api/v1/inpaint", {}).status == 401
    assert client.get("/page/main.js").status == 200
    assert client.get("/page/../api/about").status == 404


def test_no_other_file_is_served(serve, tmp_path):
    (tmp_path / "private.png").write_bytes(PHOTO)
    client = serve()
    paths = ["/page/../app.py", "/page/%2e%2e/app.py", "/page/..%2fapp.py", "/page/a%00", "/page/"]
    paths += [f"/page/{tmp_path}/private.png", f"{tmp_path}/private.png", "/api/photos/0"]
    assert {client.get(path).status for path in paths} == {404}
    assert client.post(f"/api/photos?name={tmp_path}/private.png", b"").status == 400
    assert client.post("/api/given").status == 404


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ('a"; x=y\r\nSet-Cookie: z.png', 'a"; x=y\\r\\nSet-Cookie: z'),
        ("../..\\up/写真 100%.png", "写真 100%"),
        ("", "photo"),
    ],
)
def test_a_name_stays_text(serve, name, stem):
    client = serve()
    answer = client.get(f"{client.open(PHOTO, name)}/result.png")
    kind, quoted = answer.headers["Content-Disposition"].split("; ")
    assert (kind, unquote(quoted)) == ("attachment", f"filename*=UTF-8''{stem}_inpainted.png")
    assert "Set-Cookie" not in answer.headers


def test_the_command_serves_its_photo_on_loopback_and_stops_quietly(model, tmp_path):
    (tmp_path / "mine.png").write_bytes(PHOTO)
    uf.save(model, tmp_path / "toy.safetensors")
    command = [sys.executable, "-m", "uffc_fast", "serve", tmp_path / "mine.png", "--port", "0"]
    command += ["--model", tmp_path / "toy.safetensors"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            url = urlsplit(process.stdout.readline().split()[4])
            assert (url.hostname, url.query) == ("127.0.0.1", "")
            client = Client(url.port)
            assert client.get("/api/about").json["model"] == "toy.safetensors"
            photo = client.post("/api/given").json
            assert photo["name"] == "mine.png"
            assert (
                client.post(f"/api/photos/{photo['key']}/fill", rectangle(1, 1, 9, 9)).status == 200
            )
            assert "--port" in uffc("serve", "--port", url.port)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 0
    assert (tmp_path / "mine.png").read_bytes() == PHOTO
    assert "cannot read" in uffc("serve", tmp_path / "missing.png", "--port", 0)
