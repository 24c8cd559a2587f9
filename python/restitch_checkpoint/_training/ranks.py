"""The trainer's collectives, lent to the sidecars for the length of a call.

Every round has the same shape. So a rank that fails can always say so in the round that the others are in, or are
about to enter, and each call ends with a round of its own.
"""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._errors import RestitchError

Message = tuple[int | None, Any]
"""A value, and the rank that it is for. `None` is every rank."""


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = group
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if is_distributed else 0
        self.size = dist.get_world_size(group) if is_distributed else 1
        if self.rank < 0:
            raise RestitchError("invalid", "this rank is not in the process group")
        backends = dist.get_backend_config(group) if is_distributed else "cpu:"
        pairs = [backend.split(":") for backend in backends.split(",")]
        self._device = "cpu" if any(device == "cpu" for device, _ in pairs) else pairs[0][0]
        self.bulk_device = next((device for device, name in pairs if name != "gloo"), "cpu")
        """Where tensors lie while they are sent: on the accelerator, if the group has a back end for it."""
        self._is_broken = False

    @contextlib.contextmanager
    def together(self, call: str) -> Iterator[None]:
        """An exception on one rank becomes one on all."""
        self._is_broken = False
        try:
            yield
        except Exception as error:
            if not self._is_broken:
                with contextlib.suppress(RestitchError):
                    self.route(f"the end of {call}", [], failed_on(call, self.rank, error))
            raise
        self.route(f"the end of {call}", [])

    def route(self, operation: str, messages: Sequence[Message], failure: RestitchError | None = None) -> list[Any]:
        """Delivers every rank's messages, and gives this rank's in the order of their senders."""
        if self.size == 1:
            return [value for _, value in messages]
        with self._connected():
            tag = zlib.crc32(operation.encode())
            own = [bool(messages or failure), any(to is not None for to, _ in messages), tag, -tag]
            flags = torch.tensor(own, dtype=torch.int64, device=self._device)
            dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
            has_news, is_addressed, highest, negated_lowest = flags.tolist()
            if not has_news and highest == -negated_lowest:
                return []
            sent: list[Any] = [None] * self.size
            is_root, root = self.rank == 0, self._global(0)
            dist.gather_object((operation, messages, failure), sent if is_root else None, root, self._group)
            shares = _sorted_by_rank(sent, is_addressed) if is_root else [None]
            if is_addressed:
                received: list[Any] = [None]
                dist.scatter_object_list(received, shares if is_root else None, root, self._group)
            else:
                received = shares[:1]
                dist.broadcast_object_list(received, root, self._group)
        if isinstance(received[0], RestitchError):
            self._is_broken = True
            raise received[0]
        return list(received[0])

    def exchange(self, sends: Sequence[tuple[int, torch.Tensor]], receives: Sequence[tuple[int, torch.Tensor]]) -> None:
        """Between two ranks, the nth send fills the nth receive. Every rank calls it, once nothing else can fail."""
        self.route("exchange", [])
        operations = [
            dist.P2POp(operation, tensor, self._global(rank), self._group)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for rank, tensor in transfers
        ]
        with self._connected():
            for work in dist.batch_isend_irecv(operations) if operations else []:
                work.wait()

    def exchange_bytes(self, request: dict[str, list[dict[str, Any]]]) -> list[bytes]:
        sends = [
            (it["rank"], torch.frombuffer(it["bytes"], dtype=torch.uint8).to(self._device)) for it in request["send"]
        ]
        receives = [
            (it["rank"], torch.empty(it["length"], dtype=torch.uint8, device=self._device)) for it in request["receive"]
        ]
        self.exchange(sends, receives)
        return [tensor.cpu().numpy().tobytes() for _, tensor in receives]

    def _global(self, rank: int) -> int:
        return rank if self._group is None else dist.get_global_rank(self._group, rank)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._is_broken = True
            raise RestitchError("io", f"another rank has died, or does not answer: {error}") from error


def failed_on(call: str, rank: int, error: BaseException) -> RestitchError:
    if not isinstance(error, RestitchError):
        error = RestitchError("invalid", f"{type(error).__name__}: {error}")
    reason = f"{call} failed on rank {rank}: {error.reason}"
    return RestitchError(error.code, reason, error.file, error.tensor, error.hint)


def _sorted_by_rank(sent: list[tuple[str, list[Message], RestitchError | None]], is_addressed: bool) -> list[Any]:
    """What each rank receives: its values, or the error that ends the call."""
    operations = [operation for operation, _, _ in sent]
    error = next((failure for _, _, failure in sent if failure), None)
    odd = next((rank for rank, operation in enumerate(operations) if operation != operations[0]), None)
    if odd is not None and not error:
        reason = f"rank 0 called {operations[0]} while rank {odd} called {operations[odd]}"
        error = RestitchError("invalid", reason, hint="Every rank must make the same calls in the same order")
    if error:
        return [error] * len(sent)
    shares: list[list[Any]] = [[] for _ in (sent if is_addressed else sent[:1])]
    for _, messages, _ in sent:
        for to, value in messages:
            for share in shares if to is None else [shares[to]]:
                share.append(value)
    return shares
