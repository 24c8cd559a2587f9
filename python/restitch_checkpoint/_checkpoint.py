"""Reading any checkpoint, lazily."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from ._errors import RestitchError
from ._lazy_tensor import Framework, LazyTensor, read_tensors
from ._mirror import to_options, to_source
from ._objects import build_object
from ._window import Window
from .types import OpenOptions, Progress, StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Checkpoint:
    """An open checkpoint. It holds a process, until it is closed or nothing refers to it or to its tensors."""

    format: str
    """Such as `dcp`, `torch`, `safetensors` or `hf`."""
    path: str
    """The file or folder that was read: in a run folder, that of the step."""
    iteration: int | Literal["release"] | None
    """Which step of a run folder it is."""
    tensors: Mapping[str, LazyTensor]
    """Every tensor, by its dotted name."""
    warnings: list[str]
    """What the user should know about how it was read."""

    def __init__(self, window: Window, opened: dict[str, Any]) -> None:
        self._window = window
        self.format, self.path, self.warnings = opened["format"], opened["path"], opened["warnings"]
        self.iteration = opened.get("iteration")
        self.tensors = {sent["name"]: self._lazy(sent) for sent in opened["tensors"]}
        self._has_distinct_names = len(self.tensors) == len(opened["tensors"])

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, {self.format}, {len(self.tensors)} tensors)"

    @cached_property
    def objects(self) -> Mapping[str, Any]:
        """Every other value that could be read, by its dotted name."""
        return {name: build_object(sent, self._lazy) for name, sent in self._window.call("checkpoint.objects")}

    def tensor(self, name: str) -> LazyTensor:
        """The tensor of this name. The error for a wrong name says which part of it failed."""
        value = self.tensors[name] if self._has_distinct_names and name in self.tensors else self.get(name)
        if not isinstance(value, LazyTensor):
            reason = f"it is not a tensor, but of type {type(value).__name__}"
            raise RestitchError("invalid", reason, self.path, name, "Use get()")
        return value

    def get(self, path: str) -> Any:
        """Whatever is at a dotted path: a tensor, an object, a part of one, or a group of them. Tensors stay lazy."""
        return build_object(self._window.call("checkpoint.get", path), self._lazy)

    def read_all(
        self, *, framework: Framework | None = None, on_progress: Callable[[Progress], object] | None = None
    ) -> Any:
        """Reads the whole nested state into memory, with tensors as `LazyTensor.read` gives them."""
        state = self._window.call("checkpoint.state")
        lazy: dict[int, LazyTensor] = {}
        build_object(state, lambda sent: lazy.setdefault(sent["index"], self._lazy(sent)))
        tensors = dict(zip(lazy, read_tensors(list(lazy.values()), framework, on_progress), strict=True))
        return build_object(state, lambda sent: tensors[sent["index"]])

    def close(self) -> None:
        self._window.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _lazy(self, sent: dict[str, Any]) -> LazyTensor:
        return LazyTensor(sent["name"], self._window, sent["index"], (sent["dtype"],), tuple(map(range, sent["shape"])))


def open(path: StrPath | Sequence[StrPath], **options: Unpack[OpenOptions]) -> Checkpoint:
    """Opens a checkpoint file, a checkpoint folder or a run folder. It reads the index, and never executes a pickle."""
    args = {"path": to_source(path), "options": to_options(OpenOptions, options)}
    window = Window()
    try:
        return Checkpoint(window, window.call("checkpoint.open", args))
    except BaseException:
        window.close()
        raise
