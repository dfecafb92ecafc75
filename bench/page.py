"""`uffc serve` as its users meet it: waits on large photos, and memory over many requests.

    python -m bench.page [--model FILE] [--requests 1000]

It starts a server of its own on loopback, and reads that process's figures from Linux's /proc.
"""

import argparse
import base64
import collections
import contextlib
import http.client
import io
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import skimage.data
from PIL import Image

from bench.script import run_script
from uffc_fast.errors import InputError

_CLIENTS = 20
_SCREEN = 1500  # pixels of a laptop's screen across a photo that is fitted to it


class _Server:
    def __init__(self, pid: int, port: int | None) -> None:
        self._process, self._port = Path("/proc", str(pid)), port

    def call(self, method: str, path: str, body: bytes | None = None) -> bytes:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            content = response.read()
        if response.status != 200:
            raise SystemExit(f"{path}: {response.status} {content!r}")
        return content

    def mebibytes(self, field: str) -> int:
        status = (self._process / "status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) // 1024

    def _cpu_seconds(self) -> float:
        user, system = (self._process / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    @contextlib.contextmanager
    def timing(self, seconds: list[tuple[float, float]]) -> Iterator[None]:
        """Add to `seconds` those of the clock and of the server's CPU."""
        wall, cpu = time.perf_counter(), self._cpu_seconds()
        yield
        seconds.append((time.perf_counter() - wall, self._cpu_seconds() - cpu))


@contextlib.contextmanager
def _serving(model: str | None) -> Iterator[_Server]:
    command = [sys.executable, "-m", "uffc_fast", "serve", "--port", "0"]
    command += ["--model", model] if model else []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            url = re.search(r"http\S+", process.stdout.readline())
            if url is None:
                raise InputError("the server did not start")
            yield _Server(process.pid, urlsplit(url[0]).port)
        finally:
            process.terminate()


def _file(image: Image.Image, kind: str, **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def _stroke(x: float, y: float, size: int) -> bytes:
    """Five times as long as it is wide."""
    points = [[x, y], [x + 4 * size, y + 3 * size]]
    return json.dumps([{"tool": "brush", "size": size, "points": points}]).encode()


def _waits(server: _Server, width: int, height: int) -> None:
    """For a JPEG that is stored on its side, as a phone's is. Each wait includes its tiles."""
    tile, exif = skimage.data.astronaut(), Image.Exif()
    pixels = np.tile(tile, (width // len(tile) + 1, height // len(tile) + 1, 1))[:width, :height]
    exif[274] = 6
    content = _file(Image.fromarray(pixels), "JPEG", quality=92, exif=exif)
    seconds: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)

    def show(level: int, left: int, top: int, right: int, bottom: int) -> None:
        side = state["tile"] << level
        spans = (range(a // side, -(-b // side)) for a, b in ((left, right), (top, bottom)))
        for column, row in itertools.product(*spans):
            server.call("GET", f"{photo}/tiles/current/{level}/{column}/{row}")

    fitted = int(np.log2(width / _SCREEN))
    with server.timing(seconds["open and show"]):
        state = json.loads(server.call("POST", "/api/photos", content))
        photo = f"/api/photos/{state['key']}"
        show(fitted, 0, 0, width, height)
    with server.timing(seconds["a screen of actual pixels"]):
        show(0, 1000, 1000, 1000 + _SCREEN, 2000)
    for i in range(1, 8):
        with server.timing(seconds["a stroke of 40x240 px"]):
            answer = server.call("POST", f"{photo}/fill", _stroke(400 * i, 300 * i, 40))
            show(fitted, *json.loads(answer)["changed"])
    with server.timing(seconds["undo"]):
        show(fitted, *json.loads(server.call("POST", f"{photo}/undo"))["changed"])
    for kind in ("png", "jpg"):
        with server.timing(seconds[f"download as .{kind}"]):
            server.call("GET", f"{photo}/result.{kind}")
    server.call("DELETE", photo)

    print(f"{width}x{height}, peak {server.mebibytes('VmHWM')} MiB")
    for name, runs in seconds.items():
        wall, cpu = map(statistics.median, zip(*runs, strict=True))
        slowest = f", at most {max(runs)[0]:.2f} s" if len(runs) > 1 else ""
        print(f"  {name}: {wall:.2f} s{slowest} ({cpu:.2f} s of the server's CPU)", flush=True)


def _memory(server: _Server, requests: int) -> None:
    """Each visit is five requests, with a photo of another size. Its tab is then closed."""
    whole = Image.fromarray(skimage.data.astronaut())

    def visit(number: int) -> None:
        image = whole.crop((0, 0, 256 + number * 37 % 256, 256 + number * 91 % 256))
        mask = Image.new("1", image.size)
        mask.paste(1, (100, 100, 124, 124))
        files = {"image": _file(image, "JPEG"), "mask": _file(mask, "PNG")}
        fields = {name: base64.b64encode(content).decode() for name, content in files.items()}
        server.call("POST", "/api/v1/inpaint", json.dumps(fields).encode())
        photo = (
            "/api/photos/" + json.loads(server.call("POST", "/api/photos", files["image"]))["key"]
        )
        server.call("POST", f"{photo}/fill", _stroke(60, 60, 10))
        server.call("GET", f"{photo}/tiles/current/0/0/0")
        server.call("POST", f"{photo}/leave")

    print(f"{_CLIENTS} clients at once")
    with ThreadPoolExecutor(_CLIENTS) as pool:
        for visits in np.array_split(np.arange(requests // 5), 5):
            list(pool.map(visit, visits.tolist()))
            print(f"  after {5 * (visits[-1] + 1)} requests: {server.mebibytes('VmRSS')} MiB")


def main() -> None:
    """Print the figures that the process's arguments ask for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--requests", type=int, default=1000)
    args = parser.parse_args()
    if args.requests < 25:
        raise InputError("--requests must be 25 or more")
    with _serving(args.model) as server:
        _waits(server, 4000, 3000)
        _waits(server, 8660, 5774)
    with _serving(args.model) as server:
        _memory(server, args.requests)


if __name__ == "__main__":
    run_script(main)
