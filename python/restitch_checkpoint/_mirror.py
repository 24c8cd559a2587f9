"""Options and results on their way to and from the library, by the types in types.py."""

import dataclasses
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

from ._errors import RestitchError
from ._sidecar import Handler, Sidecar
from .types import Progress

Result = TypeVar("Result")

_MISFIT = object()

_fields_of = cache(get_type_hints)


@cache
def _camel_case(name: str) -> str:
    return re.sub("_(.?)", lambda match: match[1].upper(), name)


def _choices_of(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def dtype_name(dtype: object) -> str:
    """Of a torch or numpy dtype, or of a name."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def _as_type(value: Any, hint: Any) -> Any:
    """`value` as the library takes it, or `_MISFIT`."""
    for choice in _choices_of(hint):
        kind = get_origin(choice) or choice
        if kind is Literal:
            if dtype_name(value) in get_args(choice):
                return dtype_name(value)
        elif kind in (int, float):
            if isinstance(value, numbers.Real) and not isinstance(value, bool):
                return int(value) if isinstance(value, numbers.Integral) else float(value)
        elif is_typeddict(kind):
            if isinstance(value, Mapping):
                return to_options(kind, value)
        elif kind is Sequence:
            if isinstance(value, Sequence | set | frozenset) and not isinstance(value, str | bytes):
                items = [_as_type(item, get_args(choice)[0]) for item in value]
                return _MISFIT if _MISFIT in items else items
        elif isinstance(value, kind):
            return os.fspath(value) if isinstance(value, os.PathLike) else value
    return _MISFIT


def to_options(options_type: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks keyword arguments against a `TypedDict`, and names them in camel case. `None` stands for the default."""
    hints = _fields_of(options_type)
    options = {}
    for name, value in given.items():
        if name not in hints:
            choices = get_close_matches(name, hints) or hints
            raise RestitchError("invalid", f"there is no option `{name}`", hint=f"Choose from {', '.join(choices)}")
        if value is None:
            continue
        options[_camel_case(name)] = converted = _as_type(value, hints[name])
        if converted is _MISFIT:
            wanted = (it.__name__ if it in (bool, int, float, str) else str(it) for it in _choices_of(hints[name]))
            spelt = re.sub(r"(\w+\.)+", "", " or ".join(it for it in wanted if it != str(NoneType)))
            raise RestitchError("invalid", f"`{name}` cannot be {value!r}", hint=f"It takes {spelt}")
    return options


def _from_json(value: Any, hint: Any) -> Any:
    for choice in _choices_of(hint):
        if isinstance(value, dict) and isinstance(choice, type) and dataclasses.is_dataclass(choice):
            return to_result(choice, value)
        if isinstance(value, list) and get_origin(choice) is list:
            return [_from_json(item, get_args(choice)[0]) for item in value]
        if isinstance(value, int) and choice is float:
            return float(value)
    return value


def to_result(result_type: type[Result], sent: Mapping[str, Any]) -> Result:
    """The dataclass for what the library returned."""
    hints = _fields_of(result_type)  # type: ignore[arg-type]
    return result_type(**{name: _from_json(sent.get(_camel_case(name)), hint) for name, hint in hints.items()})


def progress_handler(on_progress: Callable[[Progress], object] | None) -> Handler | None:
    return (lambda sent: on_progress(to_result(Progress, sent))) if on_progress else None


def to_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise RestitchError("invalid", f"{path!r} is not a path")
    return os.fsdecode(path)


def to_source(source: object) -> str | list[str]:
    """One path, or several folders that hold one checkpoint between them."""
    return [to_path(path) for path in source] if isinstance(source, list | tuple) else to_path(source)


def call_library(
    command: str,
    args: Sequence[object],
    given: Mapping[str, Any],
    options_type: type,
    result_type: type[Result],
    handlers: Mapping[str, Handler] | None = None,
) -> Result:
    """Runs a function of the library in a new sidecar, which sees the present folder and environment."""
    options = to_options(options_type, given)
    on_progress = progress_handler(options.pop("onProgress", None))
    with Sidecar() as sidecar:
        sent = sidecar.call(
            command, {"args": list(args), "options": options}, on_progress=on_progress, handlers=handlers
        )
    return to_result(result_type, sent)
