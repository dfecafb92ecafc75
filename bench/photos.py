"""Inpainting as a user meets it: whole processes on large photos, and a fresh process's first
pictures from big-lama beside spandrel's.

    python -m bench.photos [--sizes 50]
    python -m bench.photos --no-model

The weights are random, which changes neither time nor memory. `--no-model` times the fill from
patches instead, also for small holes in a warm process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

# Each prints the seconds from loading the file to the first picture, and for all the others.
_LOOP = """
import sys, time, torch
{imports}
start, times = time.perf_counter(), []
{load}
for i in range(int(sys.argv[2]) + 1):
    height, width = (512, 512) if i == 0 else (152 + 8 * (i % 10), 152 + 16 * (i // 10))
    image, mask = torch.rand(1, 3, height, width), torch.zeros(1, 1, height, width)
    mask[:, :, 40:100, 40:100] = 1
    with torch.no_grad():
        {call}
    times.append(time.perf_counter() - start)
print(f"first picture {{times[0]:.2f}} s, the other sizes {{times[-1] - times[0]:.1f}} s")
"""
_PROGRAMS = {
    "spandrel": _LOOP.format(
        imports="from spandrel import ModelLoader",
        load="model = ModelLoader().load_from_file(sys.argv[1]).eval()",
        call="model(image, mask)",
    ),
    "ours": _LOOP.format(
        imports="from uffc_fast import Inpainter, inpaint, load",
        load="model = Inpainter(load(sys.argv[1]), full=True)",
        call="inpaint(model, image, mask)",
    ),
}
_DESCRIBE = """
from uffc_fast.hardware import pick_device
from uffc_fast.ops.backends.diagnosis import machine
print(*machine(pick_device()).values(), sep="\\n")
"""
_MAKE = """
import sys, pathlib, uffc_fast
from uffc_fast.export.files import export
export(uffc_fast.create_model("big-lama"), pathlib.Path(sys.argv[1]))
"""
_WARM = """
import statistics, time, numpy, skimage.data, uffc_fast
def timed(name, photo, hole):
    times = []
    for _ in range(6):
        wall, cpu = time.perf_counter(), time.process_time()
        uffc_fast.inpaint(None, photo, hole)
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    wall, cpu = map(statistics.median, zip(*times[1:]))
    print(f"{name}, warm: {wall:.2f} s, {cpu:.2f} s of CPU time", flush=True)
photo = skimage.data.coffee()
hole = numpy.zeros(photo.shape[:2], bool)
hole[200:280, 480:560] = True
timed("600x400, a hole of 80 px", photo, hole)
photo = numpy.tile(photo, (8, 7, 1))[:3000, :4000]
hole = numpy.zeros(photo.shape[:2], bool)
for step in range(200):
    hole[1000 + step : 1025 + step, 900 + step : 925 + step] = True
timed("4000x3000, a slanted stroke of 300x35 px", photo, hole)
"""


def _whole_process(folder: Path, model: Path | None, width: int, height: int, hole: int) -> str:
    """The time and peak memory of `uffc inpaint`, for a square hole of `hole` px a side."""
    tile = skimage.data.astronaut()  # square
    repeats = (height // len(tile) + 1, width // len(tile) + 1, 1)
    photo = np.tile(tile, repeats)[:height, :width]
    Image.fromarray(photo).save(folder / "photo.jpg", quality=92)
    mask = Image.new("1", (width, height))
    mask.paste(1, (1000, 1000, 1000 + hole, 1000 + hole))
    mask.save(folder / "mask.png")
    command = ["inpaint", folder / "photo.jpg", folder / "mask.png"]
    command += ["--out", folder / "result.png", *(["--model", model] if model else [])]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "uffc_fast", *map(str, command)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("uffc inpaint failed")
    return (
        f"{width}x{height}, a hole of {hole} px: {time.perf_counter() - start:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU time, "
        f"peak {usage.ru_maxrss / 2**20:.2f} GiB"
    )


def main() -> None:
    """Print the timings that the process's arguments ask for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=50)
    parser.add_argument("--no-model", action="store_true")
    args = parser.parse_args()
    subprocess.run([sys.executable, "-c", _DESCRIBE], check=True)
    with tempfile.TemporaryDirectory() as folder:
        if args.no_model:
            subprocess.run([sys.executable, "-c", _WARM], check=True)
            for case in ((4000, 3000, 400), (8660, 5774, 1000), (8660, 5774, 2000)):
                print(_whole_process(Path(folder), None, *case), flush=True)
            return
        model = Path(folder, "big-lama.safetensors")
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-c", _MAKE, model], check=True)
        for width, height, hole in ((4000, 3000, 300), (8660, 5774, 2000)):
            print(_whole_process(Path(folder), model, width, height, hole), flush=True)
        for name, program in _PROGRAMS.items():
            command = [sys.executable, "-c", program, str(model), str(args.sizes)]
            print(name, subprocess.check_output(command, text=True), end="", flush=True)


if __name__ == "__main__":
    main()
