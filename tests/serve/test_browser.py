"""The page in Chromium. A downloaded mask says where the paint was; the canvas, what is shown."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import uffc_fast as uf
from serving import encoded, hole, text
from support import picture
from uffc_fast.data.pictures.sources import Upload

PIXELS = picture(600, 300)
GIVEN = Upload("given.png", encoded(PIXELS))
LAPTOP = {"viewport": {"width": 900, "height": 600}}
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    binary = shutil.which("chromium") or pytest.skip("needs Chromium: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=binary)


@pytest.fixture
def visit(browser, serve):
    """Opens the page. Afterwards it must have thrown nothing and asked no other server."""
    faults = []

    def visit(client, device=LAPTOP, query=""):
        page = browser.new_page(**device)
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.on("request", lambda r: client.url not in r.url and faults.append(r.url))
        page.goto(client.url + query)
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert not faults


def at_actual_size(page):
    """Returns the function from a pixel of the photo to its place in the window."""
    expect(page.locator("#open")).to_be_enabled()
    expect(page.locator("#stage")).to_be_visible()
    page.keyboard.press("1")
    stage = page.locator("#stage").bounding_box()
    left, top = stage["width"] / 2 - 300, stage["y"] + stage["height"] / 2 - 150
    return lambda x, y: (left + x, top + y)


def drag(page, *places):
    page.mouse.move(*places[0])
    page.mouse.down()
    for place in places[1:]:
        page.mouse.move(*place)
    page.mouse.up()


def download(page, title):
    page.click("#download")
    with page.expect_download() as event:
        page.locator("#formats button", has_text=title).click()
    content = Path(event.value.path()).read_bytes()
    return event.value.suggested_filename, np.asarray(Image.open(io.BytesIO(content)))


def wait_until_it_shows(page, place, pixels, x, y):
    probe = """([x, y, colour]) => {
        const canvas = document.getElementById("picture");
        const top = canvas.getBoundingClientRect().top;
        const { data } = canvas.getContext("2d").getImageData(x, y - top, 1, 1);
        return colour.every((value, i) => value === data[i]);
    }"""
    page.wait_for_function(probe, arg=[*place(x, y), pixels[y, x].tolist()])


def test_with_a_mouse_from_painting_to_the_download(visit, serve, inpainter):
    page = visit(
        serve(given=GIVEN, token="a-long-enough-token"), query="?token=a-long-enough-token"
    )
    place = at_actual_size(page)
    drag(page, place(50, 50), place(150, 50))
    page.get_by_label("Eraser").click()
    drag(page, place(100, 20), place(100, 80))
    page.get_by_label("Lasso").click()
    drag(page, place(200, 100), place(300, 100), place(200, 200))
    page.get_by_label("Rectangle").click()
    drag(page, place(560, 260), place(480, 200))
    name, mask = download(page, "Mask")
    assert name == "given_mask.png"
    assert mask[[50, 32, 50, 120], [33, 60, 150, 220]].all()
    assert not mask[[50, 27, 50, 190], [27, 60, 100, 290]].any()
    assert np.array_equal(mask[:, 400:], hole(mask.shape, 480, 200, 560, 260)[:, 400:])

    expect(page.get_by_role("alert")).to_be_hidden()
    assert np.array_equal(download(page, "PNG")[1], PIXELS)
    expect(page.get_by_role("alert")).to_contain_text("Press Fill")

    filled = uf.inpaint(inpainter, PIXELS, mask)
    assert (filled[230, 520] != PIXELS[230, 520]).any()
    page.click("#fill")
    wait_until_it_shows(page, place, filled, 520, 230)
    page.hover("#compare:enabled")
    page.mouse.down()
    wait_until_it_shows(page, place, PIXELS, 520, 230)
    page.mouse.up()
    wait_until_it_shows(page, place, filled, 520, 230)
    page.click("#undo")
    wait_until_it_shows(page, place, PIXELS, 520, 230)
    expect(page.locator("#fill")).to_be_enabled()  # the paint is back
    page.click("#redo")
    wait_until_it_shows(page, place, filled, 520, 230)

    page.once("dialog", lambda dialog: dialog.accept())
    page.reload()
    name, result = download(page, "PNG")
    assert name == "given_inpainted.png" and np.array_equal(result, filled)
    page.mouse.move(*place(300, 150))
    at_actual_size(page)
    page.mouse.wheel(0, -400 * np.log(2))
    expect(page.locator("#fit")).to_have_text("200%")


def test_a_duplicated_tab_leaves_the_first_ones_fills_alone(browser, serve):
    client, context = serve(given=GIVEN, photos=3), browser.new_context(**LAPTOP)
    first = context.new_page()
    first.goto(client.url)
    place = at_actual_size(first)
    drag(first, place(50, 50), place(150, 50))
    first.click("#fill")
    expect(first.locator("#compare")).to_be_enabled()
    filled = download(first, "PNG")[1]

    def duplicate():
        with context.expect_page() as event:
            first.evaluate("open(location.href)")  # which also copies the tab's storage
        return event.value

    second = duplicate()
    assert np.array_equal(download(second, "PNG")[1], filled)
    second.click("#undo")
    expect(second.locator("#redo")).to_be_enabled()
    second.set_input_files("#file", {"name": "next", "mimeType": "", "buffer": GIVEN.content})
    expect(second.locator("#name")).to_have_text("next")
    assert np.array_equal(download(first, "PNG")[1], filled)

    # With no room for a copy, a tab says so and keeps its claim to the fills.
    other = client.open(GIVEN.content)
    third = duplicate()
    expect(third.get_by_role("alert")).to_contain_text("close another tab")
    client.post(f"{other}/leave")
    third.reload()
    assert np.array_equal(download(third, "PNG")[1], filled)
    context.close()


def test_by_keyboard_and_painting_on_during_a_fill(visit, serve, held):
    page = visit(serve(held, given=GIVEN))
    at_actual_size(page)

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press("r", "ArrowLeft")
    page.keyboard.down("Shift")
    press("ArrowRight", "ArrowRight", "ArrowDown")
    page.keyboard.up("Shift")
    press("Enter")
    expect(page.locator("#progress")).to_contain_text("Filling")
    press("b", "[", "+", "+", *["ArrowUp"] * 10, "Shift+ArrowUp")
    expect(page.locator("#size")).to_have_value("33")
    expect(page.locator("#fit")).to_have_text("200%")
    held.may_end.set()
    expect(page.locator("#progress")).to_be_hidden()

    box = hole(PIXELS.shape, 284, 150, 316, 166)
    _, both = download(page, "Mask")
    assert both[box].all() and both[82, 316] and not both[82, 330]
    press("Control+z")
    assert np.array_equal(download(page, "Mask")[1], box)
    press("Control+Shift+z")
    expect(page.locator("#fill")).to_be_enabled()
    press("Delete")
    expect(page.locator("#fill")).to_be_disabled()


def test_on_a_phone_one_finger_paints_and_two_zoom(visit, serve):
    page = visit(serve(given=GIVEN), PHONE | {"color_scheme": "dark"})
    place, devtools = at_actual_size(page), page.context.new_cdp_session(page)

    def touch(*frames):
        for kind, frame in zip(("Start", "Move", "End"), (*frames, []), strict=True):
            points = [dict(zip("xy", place(*point), strict=True)) for point in frame]
            devtools.send(
                "Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points}
            )

    for control in page.locator("header button:visible, footer button, footer input:visible").all():
        box = control.bounding_box()
        assert 0 <= box["x"] <= 360 - box["width"] and box["y"] + box["height"] <= 640
    # Twice as far apart, and their middle 40 to the right: 280 is now where 300 was.
    touch([(270, 150), (330, 150)], [(280, 150), (400, 150)])
    expect(page.locator("#fit")).to_have_text("200%")
    expect(page.locator("#undo")).to_be_disabled()
    page.tap("#auto")
    touch([(300, 150)], [(300, 210)])
    expect(page.locator("#compare")).to_be_enabled()
    rows, columns = np.nonzero(download(page, "Mask")[1])
    edges = [columns.min(), rows.min(), columns.max(), rows.max()]
    assert np.abs(np.subtract(edges, [270, 140, 290, 190])).max() <= 2


def test_picking_dropping_and_pasting_with_names_and_errors_as_text(visit, serve):
    page, name = visit(serve()), "<img src=x onerror=alert(1)>.png"
    expect(page.locator("#zoom")).to_be_hidden()
    with page.expect_file_chooser() as event:
        page.click("#choose")
    event.value.set_files({"name": name, "mimeType": "image/png", "buffer": b"no picture"})
    expect(page.get_by_role("alert")).to_contain_text(f"{name} is not a picture")

    hand_over = """([type, name, content]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
        dispatchEvent(type === "drop"
            ? new DragEvent(type, { dataTransfer: data })
            : new ClipboardEvent(type, { clipboardData: data }));
    }"""
    for kind, width in (("drop", 40), ("paste", 50)):
        page.evaluate(hand_over, [kind, name, text(PIXELS[:30, :width])])
        expect(page.locator("#pixels")).to_have_text(f"{width} \N{MULTIPLICATION SIGN} 30")
        expect(page.locator("#name")).to_have_text(name)
        expect(page.get_by_role("alert")).to_be_hidden()
    assert page.locator("img").count() == 1
