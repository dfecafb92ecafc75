"""The cost of a training step and of a picture, counted with no GPU. Every time is an estimate.

With no case given, it counts a uffc step at 256 px x 16 and big-lama at 512 px. Stock takes a
few minutes a step; the other paths take seconds.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence

from bench.cost import stored, tables
from bench.cost.cards import CARDS, Card
from bench.cost.cases import HALF, PATHS, PICTURE, STEP, STOCK, Case, Count
from bench.cost.counting import count
from uffc_fast.console import progress
from uffc_fast.errors import UffcError

_CASE_OPTIONS = ("preset", "size", "batch", "precision", "memory")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench.cost", description=__doc__)
    add = parser.add_argument
    add("--card", choices=CARDS, default="3060", help="default: 3060")
    add(
        "--paths",
        nargs="+",
        choices=PATHS,
        default=PATHS,
        metavar="PATH",
        help=f"of {', '.join(PATHS)}; if stock is left out, its committed count is shown",
    )
    add("--json", action="store_true", help="print JSON, not tables")
    case = parser.add_argument_group("one case").add_argument
    case("--inference", action="store_true", help="a picture, not a training step")
    case("--preset", help="default: uffc, or big-lama for a picture")
    case("--size", type=int, help="pixels a side; default: 256, or 512")
    case("--batch", type=int, help="default: 16, or 1")
    case("--precision", choices=(HALF, "bfloat16", "float16", "float32"), help="default: half")
    case("--memory", type=float, metavar="GIB", help="recompute as a step in this budget must")
    committed = parser.add_argument_group("the committed counts").add_mutually_exclusive_group()
    committed.add_argument("--stored", action="store_true", help="print them, and count nothing")
    committed.add_argument(
        "--save", action="store_true", help="count --paths again, and rewrite the manual's tables"
    )
    return parser


def _asked_case(options: argparse.Namespace) -> Case | None:
    given = {n: getattr(options, n) for n in _CASE_OPTIONS if getattr(options, n) is not None}
    if not given and not options.inference:
        return None
    return (PICTURE if options.inference else STEP)._replace(**given)


def _counted(jobs: Iterable[tuple[Case, str, Card]]) -> Iterator[Count]:
    jobs = list(dict.fromkeys(jobs))
    with progress("Counting", len(jobs)) as bar:
        for case, path, card in jobs:
            bar.describe(f"{case.title}: {path} for the {card.name}")
            yield count(case, path, card)
            bar.advance()


def _save(paths: Sequence[str]) -> None:
    wanted = itertools.product(stored.CASES, paths, CARDS.values())
    for fresh in _counted((case, p, stored.counted_as(card, p)) for case, p, card in wanted):
        stored.save([fresh])  # at once, so that an interruption loses only one
    tables.PAGE.write_text(tables.page(), encoding="utf-8")


def _run(options: argparse.Namespace, case: Case | None) -> str:
    card = CARDS[options.card]
    if options.save:
        _save(options.paths)
    if options.save or options.stored:
        if not options.json:
            return tables.stored_report(card)
        counts = stored.counts_for(card)
    else:
        cases = [STEP, PICTURE] if case is None else [case]
        counts = list(_counted(itertools.product(cases, options.paths, [card])))
        if STOCK not in options.paths:
            counts += [c for c in stored.counts_for(card) if c.path == STOCK and c.case in cases]
    if options.json:
        return json.dumps([tables.record(c, card) for c in counts], indent=1)
    return tables.report(counts, card, detailed=options.paths)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command on `argv`, and return its exit status."""
    parser = _parser()
    options = parser.parse_args(arguments)
    case = _asked_case(options)
    if case is not None and (options.save or options.stored):
        parser.error("the committed counts have cases of their own")
    if options.inference and options.memory is not None:
        parser.error("--memory is a training step's budget")
    try:
        print(_run(options, case))
    except UffcError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
