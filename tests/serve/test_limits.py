"""Every limit refuses, and the server goes on; many clients and many requests do it no harm."""

import gc
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest

import uffc_fast as uf
from serving import answer_of, encoded, hole, rectangle, text
from support import ROOT, picture
from uffc_fast.serve import paint
from uffc_fast.serve.limits import MIB, Limits

PIXELS = picture(56, 48)
PHOTO = encoded(PIXELS)
BOX = (10, 5, 30, 20)
CALL = {"image": text(PHOTO), "mask": text(hole(PIXELS.shape, *BOX))}


def test_a_large_body_is_refused_before_it_is_sent(serve):
    client = serve()
    photo = client.open(PHOTO)
    most = {"/api/photos": Limits.body, "/api/v1/inpaint": Limits.body, f"{photo}/undo": 0}
    most |= {f"{photo}/{call}": Limits.paint_body for call in ("fill", "mask")}
    for path, size in most.items():
        assert client.post(path, None, {"Content-Length": str(size + 1)}).status == 413


def test_a_body_of_no_stated_length_is_counted_as_it_comes(serve):
    client = serve(body=len(PHOTO))
    assert client.post("/api/photos", iter([PHOTO[:99], PHOTO[99:]])).status == 200
    assert client.post("/api/photos", iter([PHOTO, b"!"])).status == 413


def test_a_stalled_body_gives_up_its_place(serve):
    client = serve(stall_seconds=0.5, jobs=1)
    assert client.post("/api/photos", b"half", {"Content-Length": "8"}).status == 408
    client.open(PHOTO)


@pytest.mark.parametrize("limit", [{"jobs": 3}, {"all_bodies": 3 * (len(str(CALL)) + 99)}])
def test_requests_past_the_queue_are_refused_while_it_waits(serve, held, limit):
    client = serve(held, **limit)
    with ThreadPoolExecutor(5) as pool:
        calls = as_completed([pool.submit(client.post, "/api/v1/inpaint", CALL) for _ in range(5)])
        early = [next(calls).result() for _ in range(2)]
        assert client.get("/").status == 200
        held.may_end.set()
        assert [(a.status, a.headers["Retry-After"]) for a in early] == [(503, "1")] * 2
        assert [call.result().status for call in calls] == [200] * 3
    assert client.post("/api/v1/inpaint", CALL).status == 200


def test_no_work_is_done_for_a_client_that_has_left(serve, held):
    client = serve(held)
    first = client.send("POST", "/api/v1/inpaint", CALL)
    held.has_begun.wait(60)
    client.send("POST", "/api/v1/inpaint", CALL).close()
    client.get("/")  # by its answer the server has seen the other go
    held.may_end.set()
    assert answer_of(first).status == client.post("/api/v1/inpaint", CALL).status == 200
    assert held.fills == 2


@pytest.mark.parametrize("limit", [{"photos": 2}, {"pixels": 3 * 56 * 48 - 1}])
def test_a_photo_is_closed_for_another_only_once_its_page_has_gone(serve, limit):
    client = serve(**limit)
    first, second = client.open(PHOTO), client.open(PHOTO)
    client.post(f"{second}/leave")
    assert client.get(second).status == 200  # it was only reloading
    assert client.post("/api/photos", PHOTO).status == 503
    client.post(f"{second}/leave")
    third = client.open(PHOTO)
    assert [client.get(photo).status for photo in (first, second, third)] == [200, 404, 200]


def test_only_the_latest_closed_tabs_can_come_back(serve):
    client = serve(left_photos=1)
    photos = [client.open(PHOTO) for _ in range(3)]
    client.post(f"{photos[2]}/leave")
    client.post(f"{photos[1]}/leave")
    assert [client.get(photo).status for photo in photos] == [200, 200, 404]


def test_the_longest_silent_photo_makes_room(serve):
    client = serve(photos=2, idle_seconds=0)
    first, second = client.open(PHOTO), client.open(PHOTO)
    client.get(first)
    client.open(PHOTO)
    assert (client.get(first).status, client.get(second).status) == (200, 404)


@pytest.mark.parametrize("limit", [{"history": 2}, {"history_bytes": 2 * 5 * 64}])
def test_the_oldest_fills_stay_but_cannot_be_undone(serve, limit):
    client = serve(**limit)
    photo = client.open(PHOTO)
    for left in (0, 10, 20):
        client.post(f"{photo}/fill", rectangle(left, 0, left + 8, 8))
    assert [client.post(f"{photo}/undo").status for _ in range(3)] == [200, 200, 409]
    first = hole(PIXELS.shape, 0, 0, 8, 8)
    assert np.array_equal((client.get(f"{photo}/result.png").pixels != PIXELS).any(2), first)
    assert np.array_equal(client.post(f"{photo}/mask", []).pixels, first)


def test_twenty_clients_at_once_get_their_own_answers(serve, inpainter):
    client = serve()

    def both_ways(seed):
        pixels, box = picture(56, 48, seed), (seed, seed, seed + 12, seed + 9)
        photo = client.open(encoded(pixels))
        client.post(f"{photo}/fill", rectangle(*box))
        inside = hole(pixels.shape, *box)
        return pixels, inside, [client.get(f"{photo}/result.png"), client.inpaint(pixels, inside)]

    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(both_ways, range(20)))
    for pixels, inside, answers in results:
        expected = uf.inpaint(inpainter, pixels, inside)
        assert all(np.array_equal(answer.pixels, expected) for answer in answers)


def test_requests_leave_nothing_behind(serve):
    """`python -m bench.page` follows the whole process over a thousand."""
    client = serve(photos=2)

    def held_after(rounds):
        for _ in range(rounds):
            photo = client.open(PHOTO)
            assert client.post(f"{photo}/fill", rectangle(*BOX)).status == 200
            assert client.post("/api/v1/inpaint", CALL).status == 200
            assert client.post("/api/photos", PHOTO[:-999]).status == 400
            client.post(f"{photo}/leave")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        before = held_after(6)
        assert held_after(15) - before < 15 * len(PHOTO) / 2
    finally:
        tracemalloc.stop()


def test_the_manual_states_each_limit():
    table = (ROOT / "docs" / "page.md").read_text(encoding="utf-8").split("## Limits")[1]
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", table)}
    units = {"body": MIB, "bodies": MIB, "bytes": MIB, "pixels": 10**6}
    of_paint = {"points": paint.MAX_POINTS, "pixels of paint": paint.MAX_TRAVEL / 10**6}
    for name, limit in (vars(Limits()) | of_paint).items():
        unit = 60 if name == "idle_seconds" else units.get(name.split("_")[-1], 1)
        assert limit / unit in stated, name
