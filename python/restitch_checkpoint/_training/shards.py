"""Which boxes of a global tensor this rank holds."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor

from .._errors import RestitchError

Box = tuple[tuple[int, ...], torch.Tensor]
"""Where a box begins in the global tensor, and a view of its elements."""

_Runs = list[tuple[int, int]]
"""Along one axis, the start and length of each run of global indexes that a rank holds, in the rank's order."""


@dataclass(frozen=True, eq=False)
class Shard:
    """Declares `tensor` to be this rank's box of a larger one. A list of them is several boxes of one tensor."""

    tensor: torch.Tensor
    shape: Sequence[int]
    """The global shape."""
    offset: Sequence[int]
    """Where the box begins."""


def is_tensor(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, Shard) for item in value)
    return isinstance(value, torch.Tensor | Shard)


def boxes_of(value: Any, name: str) -> tuple[torch.dtype, Sequence[int], list[Box]]:
    """The dtype, the global shape, and this rank's boxes. Call it under `no_grad`."""
    if isinstance(value, DTensor):
        return value.dtype, value.shape, _dtensor_boxes(value, name)
    if isinstance(value, ShardedTensor):
        boxes = [(tuple(it.metadata.shard_offsets), _with_memory(it.tensor, name)) for it in value.local_shards()]
        return value.metadata().tensor_properties.dtype, value.metadata().size, boxes
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, [((0,) * value.ndim, _with_memory(value, name))]
    shards = value if isinstance(value, list) else [value]
    dtype, shape = shards[0].tensor.dtype, [int(length) for length in shards[0].shape]
    for shard in shards:
        if shard.tensor.dtype != dtype or list(shard.shape) != shape:
            raise RestitchError("invalid", "its shards differ in dtype or in global shape", tensor=name)
        if isinstance(shard.tensor, DTensor) or not shard.tensor.ndim == len(shard.offset) == len(shape):
            reason = "a Shard needs a local tensor, a shape and an offset with the same number of axes"
            raise RestitchError("invalid", reason, tensor=name)
    return dtype, shape, [(tuple(map(int, shard.offset)), _with_memory(shard.tensor, name)) for shard in shards]


def _with_memory(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if tensor.is_meta:
        raise RestitchError("invalid", "it is on the meta device", tensor=name, hint="Call `to_empty` first")
    if tensor.layout != torch.strided:
        raise RestitchError("unsupported", f"it is {tensor.layout}, and only dense tensors can be stored", tensor=name)
    return tensor


def _dtensor_boxes(tensor: DTensor, name: str) -> list[Box]:
    mesh, placements = tensor.device_mesh, tensor.placements
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    if any(placement.is_partial() for placement in placements):
        raise RestitchError("invalid", "it is a partial sum", tensor=name, hint="Redistribute it first")
    local = _with_memory(tensor.to_local(), name)
    runs = _runs_by_axis(tensor.shape, mesh.shape, tuple(coordinate), placements)
    expected = tuple(sum(length for _, length in axis) for axis in runs)
    if expected != local.shape and (local.numel() > 0 or all(expected)):
        reason = f"its placements give this rank {list(expected)} of it, and its local tensor is {list(local.shape)}"
        raise RestitchError("invalid", reason, tensor=name, hint="Declare uneven parts with `Shard`")
    if all(len(axis) == 1 for axis in runs):
        return [(tuple(axis[0][0] for axis in runs), local)]
    # A strided shard, as FSDP2 makes over tensor parallelism, may hold rows that lie apart.
    ends = [itertools.accumulate(length for _, length in axis) for axis in runs]
    cuts = [
        [(start, slice(end - length, end)) for (start, length), end in zip(axis, axis_ends, strict=True)]
        for axis, axis_ends in zip(runs, ends, strict=True)
    ]
    return [(tuple(start for start, _ in box), local[tuple(cut for _, cut in box)]) for box in itertools.product(*cuts)]


@functools.lru_cache(maxsize=4096)
def _runs_by_axis(
    shape: tuple[int, ...], mesh: tuple[int, ...], coordinate: tuple[int, ...], placements: tuple[Any, ...]
) -> list[_Runs]:
    runs = [[(0, length)] for length in shape]
    for placement, count, index in zip(placements, mesh, coordinate, strict=True):
        if placement.is_replicate():
            continue
        groups = int(getattr(placement, "split_factor", 1))
        axis = runs[placement.dim]
        kept = [run for group in range(groups) for run in _chunk(_chunk(axis, groups, group), count, index)]
        runs[placement.dim] = kept
    return runs


def _chunk(runs: _Runs, count: int, index: int) -> _Runs:
    """Part `index` of `count`, as `torch.chunk` cuts them."""
    step = -(-sum(length for _, length in runs) // count)
    first, last, seen = step * index, step * (index + 1), 0
    kept = []
    for start, length in runs:
        low, high = max(first, seen), min(last, seen + length)
        if low < high:
            kept.append((start + low - seen, high - low))
        seen += length
    return kept
