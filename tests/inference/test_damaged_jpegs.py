"""A damaged JPEG is patched like any other, or refused before the fill."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import picture
from uffc_fast.data.pictures import coefficients
from uffc_fast.inference.inpainter import Inpainter


def encoded(width=56, height=48, **options):
    buffer = io.BytesIO()
    Image.fromarray(picture(width, height)).save(buffer, "JPEG", subsampling=0, **options)
    return buffer.getvalue()


DAMAGE = {
    "zeros for the end marker": lambda whole: whole[:-2] + bytes(500),
    "half of the end marker": lambda whole: whole[:-1],
    "junk before the end marker": lambda whole: whole[:-2] + b"junk" * 20 + whole[-2:],
    "a preview for the end marker": lambda whole: whole[:-2] + encoded(16, 16),
    "an unknown JFIF version": lambda whole: whole.replace(b"JFIF\0\1", b"JFIF\0\3"),
}


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_harmless_damage_changes_nothing_and_prints_nothing(inpaint, capfd, damage, progressive):
    whole = encoded(progressive=progressive)
    Path("whole.jpg").write_bytes(whole)
    Path("damaged.jpg").write_bytes(DAMAGE[damage](whole))
    inpaint("whole.jpg", "--out", "expected.jpg")
    expected_messages = capfd.readouterr().err
    inpaint("damaged.jpg", "--out", "result.jpg")
    assert capfd.readouterr().err == expected_messages
    assert np.array_equal(Image.open("result.jpg"), Image.open("expected.jpg"))


def test_other_messages_are_not_lost_with_libjpegs(capfd):
    with coefficients._without_remarks():
        os.write(2, b"Corrupt JPEG data: 3 extraneous bytes\nFailed: b.jpg\n")
    assert capfd.readouterr().err == "Failed: b.jpg\n"


def test_a_jpeg_that_would_drift_is_refused_before_the_fill(inpaint, monkeypatch):
    """A decoder smooths a progressive JPEG that lacks its last scans, and would not the result."""
    whole = encoded(224, 192, progressive=True)
    Path("a.jpg").write_bytes(whole[: whole.rindex(b"\xff\xda")] + whole[-2:])
    monkeypatch.delattr(Inpainter, "fill_settled")
    assert "damaged JPEG" in inpaint("a.jpg", "--out", "result.jpg")
    assert not Path("result.jpg").exists()
