"""Builds a checkpoint's objects from the descriptions of src/sidecar/files/objects.ts."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np


def _as_key(value: object) -> object:
    """A key that was an instance of some class is now a dict, which cannot be one."""
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


def _array(sent: dict[str, Any]) -> object:
    dtype = np.dtype(sent["dtype"])
    stored = dtype.newbyteorder(">" if sent["bigEndian"] else "<")
    strides = [stride * dtype.itemsize for stride in sent["strides"]]
    return np.ndarray(sent["shape"], stored, sent["payload"], strides=strides).astype(dtype)[()]


def build_object(description: object, make_tensor: Callable[[dict[str, Any]], object]) -> Any:
    made: dict[int, object] = {}

    def build(sent: Any) -> Any:
        if not isinstance(sent, dict):
            return bytes(sent) if isinstance(sent, bytearray) else sent
        match sent["kind"]:
            case "float":
                return float(sent["text"])
            case "tensor":
                return make_tensor(sent)
            case "array":
                return _array(sent)
            case "again":
                # A tuple that holds itself does not exist yet.
                return made.get(sent["id"], ...)
            case "list":
                items = made[sent["id"]] = list[object]()
                items.extend(map(build, sent["items"]))
            case "tuple":
                made[sent["id"]] = tuple(map(build, sent["items"]))
            case "set":
                made[sent["id"]] = {_as_key(build(item)) for item in sent["items"]}
            case kind:
                holder: Any = Namespace() if kind == "namespace" else {}
                made[sent["id"]] = holder
                entries = vars(holder) if kind == "namespace" else holder
                for key, value in zip(sent["items"][::2], sent["items"][1::2], strict=True):
                    built = _as_key(build(key))
                    entries[built] = build(value)
        return made[sent["id"]]

    return build(description)
