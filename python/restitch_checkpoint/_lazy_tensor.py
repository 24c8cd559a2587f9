"""Tensors that stay in the checkpoint until they are read."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from types import EllipsisType
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ._errors import RestitchError
from ._mirror import dtype_name, progress_handler
from ._window import Window, batches
from .types import Progress

Index = SupportsIndex | slice | EllipsisType
Framework = Literal["torch", "numpy"]

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_NARROW_FLOATS = ("bfloat16", "float8")


def item_size(dtype: str) -> int:
    """In bytes. `bool` takes one, as does a pair of 4-bit floats."""
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


@dataclass(frozen=True, eq=False, repr=False)
class LazyTensor:
    """A tensor in a checkpoint. Indexing and `cast` read nothing, and `read` only the bytes that it needs."""

    name: str
    _window: Window
    _index: int
    _dtypes: tuple[str, ...]
    """The stored dtype, and then those that it is cast to."""
    _axes: tuple[range | int, ...]
    """What is taken of each stored axis. An index removes the axis."""

    @property
    def dtype(self) -> str:
        """Under torch's name for it, such as `bfloat16`."""
        return self._dtypes[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self._axes if isinstance(axis, range))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_size(self.dtype)

    def __repr__(self) -> str:
        return f"LazyTensor({self.name!r}, {self.dtype}, {list(self.shape)})"

    def __getitem__(self, index: Index | tuple[Index, ...]) -> LazyTensor:
        """A part of it, by integers, slices and `...`."""
        given = list(index) if isinstance(index, tuple) else [index]
        gap = next((at for at, each in enumerate(given) if each is ...), len(given))
        left, right = given[:gap], given[gap + 1 :]
        spare = len(self.shape) - len(left) - len(right)
        try:
            if spare < 0:
                raise IndexError("too many indexes")
            each = iter([*left, *[slice(None)] * spare, *right])
            axes = tuple(_take(axis, next(each)) if isinstance(axis, range) else axis for axis in self._axes)
        except (IndexError, TypeError, ValueError) as error:
            reason = f"{index!r} is not an index of shape {list(self.shape)}"
            raise RestitchError("invalid", reason, tensor=self.name) from error
        return replace(self, _axes=axes)

    def cast(self, dtype: object) -> LazyTensor:
        """The same values, rounded to another floating dtype as torch would: what is too large becomes infinity."""
        name = dtype_name(dtype)
        if name == self.dtype:
            return self
        if name not in _FLOATS or not self.dtype.startswith(_FLOATS + _NARROW_FLOATS):
            raise RestitchError("invalid", f"{self.dtype} cannot be cast to {name}", tensor=self.name)
        return replace(self, _dtypes=(*self._dtypes, name))

    def read(
        self, *, framework: Framework | None = None, on_progress: Callable[[Progress], object] | None = None
    ) -> Any:
        """Its values, as a torch tensor where torch is installed, and otherwise as a numpy array.

        numpy lacks bfloat16 and float8, so there they become float32, which holds every value exactly.
        """
        return read_tensors([self], framework, on_progress)[0]


def _take(axis: range, index: Any) -> range | int:
    if isinstance(index, bool):
        raise TypeError("a mask is not supported")
    return axis[index] if isinstance(index, slice) else axis[operator.index(index)]


def _bounds(tensor: LazyTensor) -> list[tuple[int, int]]:
    """The smallest box that holds what is taken. A slice with a step reads the elements between, too."""
    ranges = (axis if isinstance(axis, range) else range(axis, axis + 1) for axis in tensor._axes)
    return [(min(each[0], each[-1]), max(each[0], each[-1]) + 1) if each else (0, 0) for each in ranges]


def _box_bytes(tensor: LazyTensor) -> int:
    return math.prod(end - start for start, end in _bounds(tensor)) * item_size(tensor.dtype)


def _for_numpy(tensor: LazyTensor) -> LazyTensor:
    return tensor.cast("float32") if tensor.dtype.startswith(_NARROW_FLOATS) else tensor


def _typed(tensor: LazyTensor, box: NDArray[np.uint8], framework: Framework) -> Any:
    steps = tuple(slice(None, None, axis.step if isinstance(axis, range) else 1) for axis in tensor._axes)
    sizes = [end - start for start, end in _bounds(tensor)]
    taken = box.reshape(*sizes, item_size(tensor.dtype))[steps]
    data = box if all(step.step == 1 for step in steps) else taken.flatten()
    if framework == "numpy":
        module: Any = np
    else:
        import torch as module
    dtype = getattr(module, "bool_" if module is np and tensor.dtype == "bool" else tensor.dtype, None)
    if dtype is None:
        raise RestitchError(
            "unsupported", f"{framework} {module.__version__} has no {tensor.dtype}", tensor=tensor.name
        )
    if data.size == 0:
        return module.empty(tensor.shape, dtype=dtype)
    return (data if module is np else module.from_numpy(data)).view(dtype).reshape(tensor.shape)


def read_tensors(
    tensors: Sequence[LazyTensor], framework: Framework | None, on_progress: Callable[[Progress], object] | None
) -> list[Any]:
    """Reads tensors of one checkpoint."""
    framework = framework or ("torch" if find_spec("torch") else "numpy")
    if framework not in ("torch", "numpy"):
        raise RestitchError("invalid", f"`framework` cannot be {framework!r}", hint="Choose torch or numpy")
    wanted = [_for_numpy(tensor) if framework == "numpy" else tensor for tensor in tensors]
    done, total = 0, sum(map(_box_bytes, wanted))

    def report(progress: Progress) -> None:
        if on_progress:
            on_progress(Progress(bytes_done=done + progress.bytes_done, bytes_total=total))

    results = []
    for batch in batches(wanted, _box_bytes):
        boxes = [np.empty(_box_bytes(tensor), np.uint8) for tensor in batch]
        reads = [{"index": it._index, "ranges": _bounds(it), "casts": it._dtypes[1:]} for it in batch]
        with batch[0]._window.filled("checkpoint.read", reads, progress_handler(on_progress and report)) as take:
            for box in boxes:
                take(box)
        results += [_typed(tensor, box, framework) for tensor, box in zip(batch, boxes, strict=True)]
        done += sum(box.size for box in boxes)
    return results
