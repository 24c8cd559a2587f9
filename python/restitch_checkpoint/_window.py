"""A sidecar that delivers tensor bytes through a file in memory. src/sidecar/files/window.ts is the other end."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._errors import RestitchError
from ._memory import memory_file
from ._sidecar import Handler, Sidecar

Item = TypeVar("Item")

WINDOW_BYTES = 64 * 2**20


def batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Runs of items that fit the window together. A larger item is a batch of its own."""
    batch: list[Item] = []
    filled = 0
    for item in items:
        if batch and filled + size_of(item) > WINDOW_BYTES:
            yield batch
            batch, filled = [], 0
        batch.append(item)
        filled += size_of(item)
    if batch:
        yield batch


def _release(sidecar: Sidecar, descriptor: int) -> None:
    sidecar.close()
    os.close(descriptor)


class Window:
    """It is closed when nothing refers to it any more."""

    def __init__(self) -> None:
        self._descriptor = memory_file()
        try:
            self._sidecar = Sidecar([self._descriptor])
        except BaseException:
            os.close(self._descriptor)
            raise
        self._lock = threading.RLock()
        self.close = weakref.finalize(self, _release, self._sidecar, self._descriptor)

    def call(self, command: str, args: object = None, on_progress: Handler | None = None) -> Any:
        if not self.close.alive:
            raise RestitchError("invalid", "the checkpoint has been closed")
        return self._sidecar.call(command, args, on_progress=on_progress)

    @contextmanager
    def filled(
        self, command: str, reads: Sequence[object], on_progress: Handler | None = None
    ) -> Iterator[Callable[[NDArray[np.uint8]], None]]:
        """Has the sidecar do the reads, and gives a function that copies the next one's bytes into a flat array."""
        position = 0

        def take(into: NDArray[np.uint8]) -> None:
            nonlocal position
            rest = into.data
            while rest:
                count = os.preadv(self._descriptor, [rest], position)
                if count == 0:
                    raise RestitchError("internal", "the sidecar delivered too few bytes")
                rest, position = rest[count:], position + count

        with self._lock:
            self.call(command, {"window": self._descriptor, "reads": reads}, on_progress)
            yield take
            if position > WINDOW_BYTES:
                os.ftruncate(self._descriptor, WINDOW_BYTES)
