"""Time our back ends against stock PyTorch and the published form, once checked against float32.

examples:
  python -m bench -k headline
  python -m bench -k "unit or block" --out results
  python -m bench unit --shape 4x45x75 --channels 96
  python -m bench step -k uffc --shape 4x1024 --paths "stock-*,auto"
"""

import argparse
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import torch

from bench.speed import report, run, steps, suites
from bench.speed.case import DEVICE, GPU, HALF, Options, Shape
from uffc_fast.errors import InputError
from uffc_fast.hardware import Precision
from uffc_fast.ops.backends.diagnosis import machine
from uffc_fast.outputs import check_writable


def _shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", text):
        raise argparse.ArgumentTypeError(f"give BATCHxSIDE or BATCHxHEIGHTxWIDTH, not {text!r}")
    sizes = [int(size) for size in text.split("x")]
    return Shape(batch=sizes[0], height=sizes[1], width=sizes[-1])


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number from 1, not {text!r}")
    return int(text)


def _list(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        usage="%(prog)s [SUITE ...] [options]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suites.SUITES)}; all by default")
    add("-k", default="", metavar="WORDS", help="parts of names or `headline`, with and, or, not")
    add("--list", action="store_true", help="name the chosen cases, and stop")
    add(
        "--shape",
        type=_shape,
        metavar="BxHxW",
        help="your own: the image for generator, step, inference and loader, else the plane",
    )
    add("--channels", type=_count, default=Options.channels, metavar="N", help="of unit and kernel")
    add("--precision", choices=get_args(Precision), help=f"{HALF} by default, on this machine")
    add("--paths", type=_list, default="*", help='only these, as in "published,stock-*,auto"')
    add(
        "--modes",
        type=_list,
        default="default,max-autotune" if GPU else "default",
        help="torch.compile's modes for stock; empty for none (%(default)s)",
    )
    add("--rounds", type=_count, default=7, metavar="N", help="of timing (%(default)s)")
    add("--out", type=Path, default="results", metavar="DIR", help="for records (%(default)s)")
    add(
        "--compile-only",
        nargs="*",
        choices=steps.PARTS,
        metavar="PART",
        help=f"only fill the compiler's cache; for a step, all or some of {', '.join(steps.PARTS)}",
    )
    add("--photos", type=Path, metavar="DIR", help="for the loader")
    add("--small", action="store_true", help="toy sizes, to rehearse")
    add("--torch-trace", action="store_true", help="write a torch.profiler trace of each path")
    add("--nvtx", action="store_true", help="name every range for Nsight")
    return parser


def _refuse_unknown(kind: str, given: Sequence[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"there is no {kind} {name!r}; choose from {', '.join(known)}")


def _entries(args: argparse.Namespace) -> list[suites.Entry]:
    _refuse_unknown("suite", args.suites, suites.SUITES)
    if args.modes:
        _refuse_unknown("mode", args.modes, list(torch._inductor.list_mode_options()))
    options = Options(
        precision=args.precision or HALF, modes=args.modes, small=args.small, channels=args.channels
    )
    precisions = ["float32", HALF, "float16"] if GPU else ["float32", HALF]
    everything = suites.entries(
        options, [args.precision] if args.precision else precisions, args.shape, args.photos
    )
    chosen = [
        entry
        for entry in everything
        if entry.suite in (args.suites or suites.SUITES) and suites.matches(args.k, entry)
    ]
    if not chosen:
        raise InputError("no case matches; --list alone names them all")
    return chosen


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command on `argv`, and return its exit status."""
    parser = _parser()
    args = parser.parse_args(argv)
    timing = args.compile_only is None
    try:
        entries = _entries(args)
        if timing and not args.list:
            check_writable(args.out / "speed.jsonl")
    except InputError as error:
        parser.error(str(error))
    if args.list:
        print("\n".join(entry.name + " (headline)" * entry.headline for entry in entries))
        return 0

    if timing:
        args.out.mkdir(parents=True, exist_ok=True)
        print(*machine(DEVICE).values(), sep="\n", flush=True)
    settings = run.Settings(
        out=args.out, rounds=args.rounds, paths=args.paths, trace=args.torch_trace, nvtx=args.nvtx
    )
    records, start = [], time.monotonic()
    for number, entry in enumerate(entries, 1):
        run.say(f"[{number}/{len(entries)}, {time.monotonic() - start:.0f} s] {entry.name}")
        if timing:
            records.append(run.time_case(entry, settings))
            report.append(args.out, records[-1])  # now, in case time runs out
            print(report.describe(records[-1]), flush=True)
        else:
            records.append(run.compile_case(entry, args.compile_only or steps.PARTS))
    if timing:
        print(f"\n{report.table(report.rows(records))}", flush=True)
        report.plot(report.read(args.out), args.out / "speed.png")
    if all(record.get("skipped", "").startswith(run.NO_SUCH_PATH) for record in records):
        run.say("No path matches --paths; the table names them.")
        return 1
    return int(any(map(report.failed, records)))


if __name__ == "__main__":
    sys.exit(main())
