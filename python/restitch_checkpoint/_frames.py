"""Messages to and from the sidecar, in the frames that src/sidecar/frames.ts describes."""

import json
import math
import os
import struct
from typing import Any

Message = dict[str, Any]

_MAX_SAFE_INTEGER = 2**53 - 1


def encode_frame(message: Message) -> list[bytes | bytearray]:
    parts: list[bytes | bytearray] = [b""]

    def tagged(value: object) -> object:
        kind = type(value)
        if kind is str or value is None:
            return value
        if isinstance(value, int):
            return value if abs(value) <= _MAX_SAFE_INTEGER else {"$int": str(value)}
        if isinstance(value, list | tuple):
            return [tagged(item) for item in value]
        if isinstance(value, dict):
            return {key: tagged(item) for key, item in value.items()}
        if isinstance(value, bytes | bytearray):
            parts.append(value)
            return {"$bytes": len(parts) - 1}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": json.dumps(value)}
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    parts[0] = json.dumps(tagged(message), separators=(",", ":")).encode()
    return [struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)), *parts]


def write_frame(descriptor: int, frame: list[bytes | bytearray]) -> None:
    for part in frame:
        rest = memoryview(part)
        while rest:
            rest = rest[os.write(descriptor, rest) :]


def _read(descriptor: int, length: int) -> bytearray:
    data = bytearray(length)
    rest = memoryview(data)
    while rest:
        count = os.readv(descriptor, [rest])
        if count == 0:
            raise EOFError
        rest = rest[count:]
    return data


def read_frame(descriptor: int) -> Message:
    """The next message, with a `bytearray` for any bytes in it. Raises `EOFError` when there is none."""
    (count,) = struct.unpack("<Q", _read(descriptor, 8))
    parts = [_read(descriptor, length) for length in struct.unpack(f"<{count}Q", _read(descriptor, 8 * count))]

    def untagged(value: dict[str, Any]) -> object:
        if "$bytes" in value:
            return parts[value["$bytes"]]
        if "$int" in value:
            return int(value["$int"])
        return float(value["$float"]) if "$float" in value else value

    message: Message = json.loads(parts[0], object_hook=untagged)
    return message
