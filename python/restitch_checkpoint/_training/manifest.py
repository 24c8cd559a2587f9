"""This rank's tensors, listed as src/sidecar/training/manifest.ts reads them."""

import bisect
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .shards import boxes_of

Path = tuple[str | int, ...]

_SMALL = 256
_LARGE_START = 2**40
"""Scalars, such as steps, are laid out ahead of the rest, so that one request fetches thousands."""


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


class Manifest:
    """Gives each box a position, as if the bytes of all lay end to end. The sidecar asks for bytes by position."""

    def __init__(self) -> None:
        self.parts: dict[int, torch.Tensor] = {}
        self._rows: list[object] = []
        self._ends = [0, _LARGE_START]
        self._positions: dict[int, int] = {}
        self._sorted: list[int] = []

    def add(self, path: Path, value: Any, must_agree: bool | None = None) -> None:
        dtype, shape, boxes = boxes_of(value, name_of(path))
        parts = [(offset, tensor.shape, self._place(tensor)) for offset, tensor in boxes if tensor.numel() > 0]
        self._rows.append((path, str(dtype).removeprefix("torch."), shape, parts, must_agree))

    def encode(self) -> bytes:
        return json.dumps(self._rows, separators=(",", ":")).encode()

    def spans(self, ranges: Sequence[Sequence[int]]) -> Iterator[tuple[torch.Tensor, int, int, int]]:
        """Each tensor in `ranges`, the first byte and the count that they take of it, and how far into them that is."""
        positions = self._sorted = self._sorted or sorted(self.parts)
        done = 0
        for position, length in ranges:
            index, end = bisect.bisect_right(positions, position) - 1, done + length
            while done < end:
                tensor, start = self.parts[positions[index]], position - positions[index]
                count = min(tensor.nbytes - start, end - done)
                yield tensor, start, count, done
                index, position, done = index + 1, position + count, done + count

    def _place(self, tensor: torch.Tensor) -> int:
        """Tied weights get one position."""
        if id(tensor) not in self._positions:
            region = tensor.nbytes > _SMALL
            self._positions[id(tensor)] = self._ends[region]
            self.parts[self._ends[region]] = tensor
            self._ends[region] += tensor.nbytes
        return self._positions[id(tensor)]
