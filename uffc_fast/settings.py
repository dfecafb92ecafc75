"""Typed settings: frozen dataclasses updated from mappings, YAML files and `key=value` text."""

import contextlib
import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml

from uffc_fast.errors import InputError

Settings = TypeVar("Settings")
# A field's annotation, such as `int | None` or `Literal[...]`. Python has no type for these.
Annotation = Any
# A setting's value. Its type is known only from its key.
Value = Any

MAX_FILE_BYTES = 1 << 18
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A question that offers the choice nearest to `word`, whole or after its last dot."""

    def last_part(key: str) -> str:
        return key.split(".")[-1]

    def likeness(choice: str) -> float:
        pairs = ((word, choice), (last_part(word), last_part(choice)))
        return sum(difflib.SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)

    return f"did you mean {max(choices, key=likeness)!r}?"


def check_ranges(settings: object, **ranges: tuple[float, float]) -> None:
    """Check fields of `settings` against `name=(lowest, highest)`. None always passes.

    Raises:
        InputError: a field is out of its range.
    """
    for name, (low, high) in ranges.items():
        number = getattr(settings, name)
        if number is not None and not low <= number <= high:
            raise InputError(f"{name} must be from {low:g} to {high:g}, not {number}")


def _scalar(kind: type, given: Value) -> str | bool | float | None:
    """`given` as a `kind`, or None if it is not one."""
    if kind is str and isinstance(given, str | Path):
        return str(given)
    if kind is bool:
        return _BOOLEANS.get(str(given).lower())
    if kind in (int, float) and not isinstance(given, bool):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(given)
            if math.isfinite(number) and kind(number) == number:
                return kind(number)
    return None


def _typed(kind: Annotation, given: object, key: str) -> Value:
    """`given` as the field `key`, whose annotation is `kind`, would hold it."""
    origin = typing.get_origin(kind)
    options = typing.get_args(kind)
    shown = f"a {type(given).__name__}" if isinstance(given, dict | list) else repr(given)
    if origin in (types.UnionType, typing.Union):
        empty = given is None or (isinstance(given, str) and given.lower() in ("null", "~", ""))
        kind_if_set, *_ = options
        return None if empty else _typed(kind_if_set, given, key)
    if origin is Literal:
        if given not in options:
            near = suggestion(given if isinstance(given, str) else "", options)
            raise InputError(f"{key} must be one of {', '.join(options)}, not {shown}; {near}")
        return given
    if origin is tuple:
        parts = given.strip("[]() ").split(",") if isinstance(given, str) else given
        if not isinstance(parts, list | tuple) or len(parts) != len(options):
            raise InputError(f"{key} must be a list of {len(options)} values, not {shown}")
        return tuple(_typed(o, part, key) for o, part in zip(options, parts, strict=True))
    result = _scalar(kind, given)
    if result is None:
        raise InputError(f"{key} must be {_NOUNS[kind]}, not {shown}")
    return result


def _fields(kind: type, prefix: str = "") -> dict[str, Annotation]:
    """Every dotted key, sections included, with its type."""
    found = {}
    for name, hint in typing.get_type_hints(kind).items():
        found[prefix + name] = hint
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found.update(_fields(hint, f"{prefix}{name}."))
    return found


def dotted(kind: type, given: Mapping[str, object], prefix: str = "") -> dict[str, Value]:
    """`given` under dotted keys, each value converted to its field's type.

    Args:
        kind: the dataclass of the settings.
        given: values or their text, under nested or dotted keys.
        prefix: the section that `given` belongs to, with its dot.

    Raises:
        InputError: a key is unknown, or a value is not of its field's type.
    """
    fields = _fields(kind)
    flat = {}
    for name, item in given.items():
        key = f"{prefix}{name}"
        if key not in fields:
            raise InputError(f"unknown setting {key!r}; {suggestion(key, fields)}")
        if not dataclasses.is_dataclass(fields[key]):
            flat[key] = _typed(fields[key], item, key)
        elif isinstance(item, Mapping):
            flat.update(dotted(kind, item, f"{key}."))
        elif item not in ("", None):
            inside = ", ".join(k for k in fields if k.startswith(f"{key}."))
            raise InputError(f"{key} is a section, not a value; it holds {inside}")
    return flat


def updated(settings: Settings, given: Mapping[str, object]) -> Settings:
    """A copy of the dataclass `settings` with the changes in `given`, as `dotted` takes them.

    Raises:
        InputError: a key is unknown, or a value has the wrong type or is out of range.
    """
    changes: dict[str, Value] = {}
    sections: dict[str, dict[str, Value]] = {}
    for key, item in dotted(type(settings), given).items():
        head, _, rest = key.partition(".")
        if rest:
            sections.setdefault(head, {})[rest] = item
        else:
            changes[key] = item
    for name, section in sections.items():
        changes[name] = updated(getattr(settings, name), section)
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


class _Loader(yaml.BaseLoader):
    """Reads every value as text, since the field's type says what it means."""

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, Value]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets {key.value!r} again")
            seen.add(key.value)
        return mapping


def read_yaml(path: Path) -> dict[str, Value]:
    """The mapping in the YAML file at `path`, with every scalar as text.

    Raises:
        InputError: the file is too large, is not YAML, repeats a key or holds no mapping.
        OSError: it cannot be read.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES >> 10} KiB, too large for a config")
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if content and not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines, with a space after the colon")
    return content or {}


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """The keys and texts of `key=value` strings. Raises `InputError` for one with no `=`."""
    parsed = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, not {assignment!r}")
        parsed[key.strip()] = text.strip()
    return parsed
