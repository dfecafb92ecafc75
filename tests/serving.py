"""A client for a server that a test has started on loopback, and the paint that it sends."""

import base64
import http.client
import io
import json
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from PIL import Image


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def image(self):
        assert self.status == 200, self.content
        return Image.open(io.BytesIO(self.content))

    @property
    def pixels(self):
        return np.asarray(self.image)


def answer_of(connection):
    response = connection.getresponse()
    answer = Answer(response.status, response.headers, response.read())
    connection.close()
    return answer


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}/"

    def send(self, method, path, body=None, headers=None):
        """Send a request, and leave its answer to `answer_of`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method, path, body, headers or {})
        return connection

    def get(self, path, headers=None):
        return answer_of(self.send("GET", path, None, headers))

    def post(self, path, body=None, headers=None):
        return answer_of(self.send("POST", path, body, headers))

    def open(self, content, name="photo"):
        """The path of the photo that it opened."""
        answer = self.post(f"/api/photos?name={quote(name)}", content)
        assert answer.status == 200, answer.content
        return f"/api/photos/{answer.json['key']}"

    def inpaint(self, image, mask, **fields):
        return self.post("/api/v1/inpaint", {"image": text(image), "mask": text(mask), **fields})


def encoded(pixels, kind="PNG", **options):
    buffer = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def text(content):
    """A picture, or its file, in base64."""
    if isinstance(content, str):
        return content
    return base64.b64encode(content if isinstance(content, bytes) else encoded(content)).decode()


def rectangle(left, top, right, bottom):
    return [{"tool": "rectangle", "size": 1, "points": [[left, top], [right, bottom]]}]


def hole(shape, left, top, right, bottom):
    inside = np.zeros(shape[:2], bool)
    inside[top:bottom, left:right] = True
    return inside
