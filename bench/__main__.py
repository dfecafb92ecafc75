"""python -m bench [-k unit] [--out results] [options of conftest.py and of pytest]"""

import argparse
import sys
from pathlib import Path

import pytest

from bench.report import report

parser = argparse.ArgumentParser(add_help=False)
parser.add_argument("--out", type=Path, default=Path("results"))
known, rest = parser.parse_known_args()
known.out.mkdir(parents=True, exist_ok=True)
status = pytest.main(
    [
        *(
            str(Path(__file__).parent),
            "-q",
            "--benchmark-quiet",
            "--disable-warnings",
            "--show-capture=no",
        ),
        *(f"--out={known.out}", f"--benchmark-json={known.out / 'pytest-benchmark.json'}", *rest),
    ]
)
print(report(known.out))
sys.exit(status)
