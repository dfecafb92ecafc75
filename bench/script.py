"""How the scripts end."""

import sys
from collections.abc import Callable
from typing import NoReturn

from uffc_fast.errors import InputError


def run_script(main: Callable[[], int | None]) -> NoReturn:
    """Exit with the status that `main` returns. Bad input gets its message and no traceback."""
    try:
        sys.exit(main())
    except InputError as error:
        sys.exit(f"error: {error}")
