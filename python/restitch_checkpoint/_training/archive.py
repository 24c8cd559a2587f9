"""Plain values cross to and from the sidecar as torch.save writes them, and come back through torch's safe loader."""

import collections
import contextlib
import io
import pickle
import re
import types
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor

from .._errors import RestitchError
from .shards import Shard

_COMMON = [
    *(bytes, dict, float, frozenset, int, list, range, slice, str, tuple),
    *(collections.defaultdict, collections.deque),
    *{type(numpy.dtype(code)) for code in numpy.typecodes["All"]},
]


def dump(values: Mapping[str, object], used: set[Any] | None = None) -> bytes:
    """`used` gains the classes and functions that the values are rebuilt with."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, DTensor | Shard):
                raise TypeError("a shard cannot lie in a tuple, in an object or in extra_state")
            is_function = isinstance(value, types.FunctionType | types.BuiltinFunctionType)
            # A builtin such as getattr would let a file reach anything.
            if used is not None and (isinstance(value, type) or (is_function and value.__module__ != "builtins")):
                used.add(value)
            # The safe loader adds items to a dict or a list alone.
            if type(value) is collections.defaultdict:
                return collections.defaultdict, (value.default_factory, dict(value))
            if type(value) is collections.deque:
                return collections.deque, (list(value), value.maxlen)
            return NotImplemented

    def save(value: object) -> bytes:
        file = io.BytesIO()
        torch.save(value, file, types.SimpleNamespace(__name__="pickle", Pickler=Pickler))
        return file.getvalue()

    errors = (AttributeError, TypeError, pickle.PicklingError)
    try:
        return save(values)
    except errors:
        for name, value in values.items():
            try:
                save(value)
            except errors as error:
                hint = "Leave that part out of the state"
                name = "extra_state" if name == "extraState" else name
                raise RestitchError("invalid", f"it cannot be saved: {error}", tensor=name, hint=hint) from error
        raise


def load(archive: bytes, current: Mapping[str, object]) -> dict[str, Any]:
    """Builds only what torch trusts, numpy's arrays, and the classes that the job's `current` values have."""
    trusted = set(_COMMON)
    dump({"arrays": (numpy.zeros(1), numpy.float64(0))}, trusted)
    with contextlib.suppress(RestitchError):
        dump(current, trusted)
    # Arrays that numpy 1 pickled name its modules.
    older = [
        (it, f"numpy.core.multiarray.{it.__name__}") for it in trusted if it.__module__ == "numpy._core.multiarray"
    ]
    # torch forgets these afterwards, even those that the job had added itself.
    added: list[Any] = list((trusted | set(older)) - set(torch.serialization.get_safe_globals()))
    try:
        with torch.serialization.safe_globals(added):
            values: dict[str, Any] = torch.load(io.BytesIO(archive), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
        what = f"needs {found[1] or found[2]}, which the job's own state does not use" if found else "is not plain data"
        hint = "If you trust the checkpoint, allow it with `torch.serialization.add_safe_globals`"
        raise RestitchError("unsupported", f"a stored value {what}", hint=hint) from error
    return values
