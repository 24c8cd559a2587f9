"""Moves live tensors between shardings. src/sidecar/training/reshard.ts plans it, and torch moves the bytes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._errors import RestitchError
from .._sidecar import Sidecar
from .optimizers import add_for_save
from .options import Location, Naming, Rules, given, located
from .ranks import Ranks
from .staging import as_bytes
from .walk import Walk


def plan_reshard(
    source: object,
    target: object,
    *,
    process_group: "dist.ProcessGroup | None" = None,
    names: Naming | None = None,
    rules: Rules | None = None,
    reverse: bool | None = None,
    config: Location | None = None,
    cast: bool = False,
    allow: Sequence[str] = (),
    memory: int | None = None,
) -> "ReshardPlan":
    """Plans the filling of `target` from `source`. Each is a module, or a dict of tensors, DTensors and shards.

    Every rank calls it, with `{}` for a side of which it holds nothing. Tensors are matched by name.

    Args:
        names: The naming that the target has, where the source has another. `config` is the model's `config.json`.
        rules: Rules, or a file of them, that turn the source's tensors into the target's. `reverse` undoes them.
        cast: Convert between floating dtypes. With `allow=["overflow"]`, even to infinity.
        memory: The most bytes that a rank buffers at once. The default is 64 MiB.
    """
    ranks = Ranks(process_group)
    with ranks.together("plan_reshard"), torch.no_grad():
        layout = _layout(*_walks(source, target))
        layouts = ranks.route("plan_reshard", [(0, layout)])
        plans = []
        if ranks.rank == 0:
            renaming = given(names=names, rules=located(rules), reverse=reverse, config=located(config))
            options = {**renaming, **given(cast=cast, allow=allow, memory=memory)}
            with Sidecar() as sidecar:
                plans = sidecar.call("planReshard", {"ranks": layouts, "options": options})
        (own,) = ranks.route("plan_reshard", list(enumerate(plans)))
    return ReshardPlan(ranks, source, target, layout, json.loads(own), "overflow" in allow)


def _walks(source: object, target: object) -> tuple[Walk, Walk]:
    walks = Walk(source), Walk(target)
    for walk in walks:
        for optimizer in walk.optimizers:
            add_for_save(walk, optimizer)
    _assert_apart(*walks)
    return walks


def _layout(source: Walk, target: Walk) -> dict[str, bytes]:
    return {"sources": source.manifest.encode(), "targets": target.manifest.encode()}


def _assert_apart(*sides: Walk) -> None:
    """An early batch would overwrite what a later one reads."""
    spans = []
    for side, walk in enumerate(sides):
        for part in walk.manifest.parts.values():
            extent = 1 + sum((length - 1) * stride for length, stride in zip(part.shape, part.stride(), strict=True))
            spans.append((str(part.device), part.data_ptr(), part.data_ptr() + extent * part.itemsize, side))
    ends: dict[tuple[str, int], int] = {}
    for device, start, end, side in sorted(spans):
        if start and start < ends.get((device, 1 - side), 0):
            raise RestitchError("invalid", "the source and the target share memory", hint="Leave out what they share")
        ends[device, side] = max(end, ends.get((device, side), 0))


class ReshardPlan:
    """One rank's part of a reshard that is checked, and has moved nothing yet. `plan_reshard` makes it."""

    def __init__(
        self, ranks: Ranks, source: object, target: object, layout: object, batches: list[Any], may_overflow: bool
    ) -> None:
        self._ranks, self._source, self._target, self._layout = ranks, source, target, layout
        self._batches, self._may_overflow = batches, may_overflow

    @property
    def batches(self) -> int:
        """How many rounds it takes."""
        return len(self._batches)

    def run(self) -> None:
        """Fills the target from the source as it is now. All ranks call it, as often as they like."""
        with self._ranks.together("the reshard"), torch.no_grad():
            source, target = _walks(self._source, self._target)
            if _layout(source, target) != self._layout:
                raise RestitchError("invalid", "the tensors' names or shards have changed", hint="Plan it again")
            for batch in self._batches:
                self._move(batch, source.manifest.parts, target.manifest.parts)
            for finish in target.finishers:
                finish()

    def _move(self, batch: Any, sources: Mapping[int, torch.Tensor], targets: Mapping[int, torch.Tensor]) -> None:
        sends, receives, copies = [], [], []
        for send in batch["sends"]:
            elements = self._elements(send["view"], sources)
            packed = as_bytes(elements.to(self._ranks.bulk_device).contiguous())
            sends += [(rank, packed) for rank in send["ranks"]]
        for fill in batch["fills"]:
            box = tuple(
                slice(start, start + length) for start, length in zip(fill["offset"], fill["size"], strict=True)
            )
            into = targets[fill["position"]].detach()[box]
            if "view" in fill:
                copies.append((into, fill["view"]))
                continue
            is_direct = into.is_contiguous() and into.device.type == self._ranks.bulk_device
            buffer = into if is_direct else torch.empty(into.shape, dtype=into.dtype, device=self._ranks.bulk_device)
            receives.append((fill["rank"], as_bytes(buffer)))
            copies += [] if is_direct else [(into, buffer)]
        self._ranks.exchange(sends, receives)
        for into, origin in copies:
            into.copy_(origin if isinstance(origin, torch.Tensor) else self._elements(origin, sources))

    def _elements(self, view: Mapping[str, Any], sources: Mapping[int, torch.Tensor]) -> torch.Tensor:
        if view["position"] is None:
            return torch.zeros(view["size"], dtype=getattr(torch, view["casts"][-1]))
        part = sources[view["position"]].detach().contiguous()
        elements = part.as_strided(view["size"], view["strides"], part.storage_offset() + view["start"])
        for dtype in (getattr(torch, name) for name in view["casts"]):
            before, elements = elements, elements.to(dtype)
            is_narrower = elements is not before and torch.finfo(dtype).max < torch.finfo(before.dtype).max
            if is_narrower and not self._may_overflow and (elements.isinf() & before.isfinite()).any():
                reason, hint = f"it holds a value that is too large for {dtype}", 'Pass `allow=["overflow"]` to go on'
                raise RestitchError("invalid", reason, tensor=view["tensor"], hint=hint)
        return elements
