"""Lets an unchanged `dcp.load` read any checkpoint. src/sidecar/files/reader.ts is the other end."""

from __future__ import annotations

import dataclasses
import io
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from ._errors import RestitchError
from ._lazy_tensor import item_size
from ._mirror import to_options, to_source
from ._window import Window, batches
from .types import ReaderOptions, StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DATA_TYPES = {
    "_io": "BytesIO",
    "argparse": "Namespace",
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric": "_frombuffer",
    "pathlib": "PosixPath PurePosixPath",
    "pathlib._local": "PosixPath PurePosixPath",
    "torch": "Size device",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
}


def _assert_plain_data(names: Sequence[str], file: str, key: str) -> None:
    """torch's planner unpickles an object with no limits, so it is given none that could run the file's code."""
    trusted = {
        it[1] if isinstance(it, tuple) else f"{it.__module__}.{it.__qualname__}"
        for it in torch.serialization.get_safe_globals()
    }
    for path in names:
        module, _, name = path.rpartition(".")
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or path in trusted or name in _DATA_TYPES.get(module, "").split()):
            hint = "If you trust it, pass it to torch.serialization.add_safe_globals"
            raise RestitchError("unsupported", f"loading it would run {path}", file, key, hint)


class _Items(dict[str, STORAGE_TYPES]):
    """Lists the checkpoint's own names, and also answers to those that a job may give the same values."""

    def __init__(self) -> None:
        self.aliases: dict[str, STORAGE_TYPES] = {}

    def __missing__(self, name: str) -> STORAGE_TYPES:
        return self.aliases[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.aliases

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self.aliases.get(name, default))


def _describe(item: dict[str, Any]) -> STORAGE_TYPES:
    if "dtype" not in item:
        return BytesStorageMetadata()
    size = torch.Size(item["shape"])
    chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(getattr(torch, item["dtype"])), size, [chunk])


def _read_of(item: ReadItem) -> dict[str, Any]:
    return {"name": item.storage_index.fqn, "offset": list(item.storage_offsets), "size": list(item.lengths)}


class CheckpointReader(StorageReader):
    """A `storage_reader` for `torch.distributed.checkpoint.load` that reads any format, and checks its checksums."""

    def __init__(self, path: StrPath | Sequence[StrPath], **options: Unpack[ReaderOptions]) -> None:
        self._path, self._options = to_source(path), to_options(ReaderOptions, options)
        self._window: Window | None = None
        self._opened: dict[str, Any] = {}

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        self.close()
        if checkpoint_id is not None:
            self._path = to_source(checkpoint_id)

    def close(self) -> None:
        """Ends its process, as the end of a load does. The next load starts another."""
        if self._window:
            self._window.close()
        self._window = None

    def _open(self) -> Window:
        if self._window is None:
            window = Window()
            try:
                self._opened = window.call("reader.open", {"path": self._path, "options": self._options})
            except BaseException:
                window.close()
                raise
            self._window = window
            for warning in self._opened["warnings"]:
                warnings.warn(warning, stacklevel=2)
        return self._window

    def read_metadata(self) -> Metadata:
        self._open()
        items, paths = _Items(), {}
        for item in self._opened["items"]:
            if "path" in item:
                items[item["name"]], paths[item["name"]] = _describe(item), tuple(item["path"]) or (item["name"],)
            else:
                items.aliases[item["name"]] = _describe(item)
        return Metadata(items, planner_data=paths)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        reads = [_read_of(item) for item in plan.items if item.type == LoadItemType.TENSOR]
        ranges = self._open().call("reader.partRanges", reads)
        return dataclasses.replace(plan, storage_data=(self._opened.get("iteration"), ranges))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Where several ranks read parts of one stored range, one of them reads the rest too, for its checksum."""
        iterations = {plan.storage_data[0] for plan in plans}
        if len(iterations) > 1:
            reason = f"the ranks opened different steps: {', '.join(sorted(map(str, iterations)))}"
            raise RestitchError("invalid", reason, self._opened["path"], hint="Pass `iteration`")
        readers: dict[str, dict[int, int]] = {}
        for rank, plan in enumerate(plans):
            for name, unread in plan.storage_data[1]:
                readers.setdefault(name, {})[rank] = unread
        loads = [0] * len(plans)
        left_to_others: list[list[str]] = [[] for _ in plans]
        for name, unread_by_rank in readers.items():
            load, checker = min((loads[rank] + unread, rank) for rank, unread in unread_by_rank.items())
            loads[checker] = load
            for rank in unread_by_rank.keys() - {checker}:
                left_to_others[rank].append(name)
        return [dataclasses.replace(plan, storage_data=it) for plan, it in zip(plans, left_to_others, strict=True)]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        try:
            window = self._open()
            for item in plan.items:
                if item.type == LoadItemType.BYTE_IO:
                    sent = window.call("reader.object", item.storage_index.fqn)
                    _assert_plain_data(sent["globals"], self._opened["path"], item.storage_index.fqn)
                    planner.load_bytes(item, io.BytesIO(sent["archive"]))
            self._read_tensors([item for item in plan.items if item.type != LoadItemType.BYTE_IO], planner, window)
            window.call("reader.finish", plan.storage_data if isinstance(plan.storage_data, list) else [])
        finally:
            self.close()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_tensors(self, items: list[ReadItem], planner: LoadPlanner, window: Window) -> None:
        dtypes = {item["name"]: item.get("dtype") for item in self._opened["items"]}

        def size_of(item: ReadItem) -> int:
            return math.prod(item.lengths) * item_size(dtypes[item.storage_index.fqn])

        for batch in batches((item for item in items if size_of(item) > 0), size_of):
            with window.filled("reader.read", [_read_of(item) for item in batch]) as take:
                for item in batch:
                    target = planner.resolve_tensor(item).detach()
                    if target.size() != item.lengths:
                        reason = f"{list(item.lengths)} was read for a tensor of shape {list(target.size())}"
                        raise RestitchError("invalid", reason, self._opened["path"], item.storage_index.fqn)
                    dtype = getattr(torch, dtypes[item.storage_index.fqn])
                    landing = target if _is_plain_memory(target, dtype) else _on_cpu(item.lengths, dtype)
                    take(landing.as_strided([landing.numel()], [1]).view(torch.uint8).numpy())
                    if landing is not target:
                        target.copy_(landing)
                    planner.commit_tensor(item, target)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return True


def _on_cpu(size: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="cpu")


def _is_plain_memory(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether stored bytes of this dtype can be read straight into it."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.dtype == dtype and tensor.is_contiguous()
