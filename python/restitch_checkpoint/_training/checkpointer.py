"""Saves and loads the state of a running job. src/sidecar/training/checkpointer.ts is the other end."""

import operator
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
import torch.distributed as dist

from .._errors import RestitchError
from .._sidecar import Handler, Sidecar
from .options import Location, Naming, Rules, given, located
from .pending import PendingSave
from .ranks import Ranks, failed_on
from .staging import StagingBuffer
from .transfer import Loading, Saving

Iteration = int | Literal["release"]


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


State = Mapping[str, Any] | Stateful

_NODE_FLAGS = ("--optimize-for-size", "--max-inlined-bytecode-size-cumulative=150")
"""Every rank keeps a sidecar, so its heap stays small. A call is too short to repay the compiler for deep inlining."""


@dataclass(frozen=True)
class ExtraStateReport:
    """How the ranks' own state fared. It cannot be resharded, so on another number of ranks some does not follow."""

    loaded: bool
    """Whether this rank's was loaded."""
    missing_ranks: list[int]
    """Ranks of this job for which none was saved. Theirs is as it was."""
    unused_ranks: list[int]
    """Ranks that saved some, and that this job does not have."""


@dataclass(frozen=True)
class LoadResult:
    """What a load did."""

    iteration: int
    """The number of steps done. It is 0 for a release, for `finetune`, and for what is no step of a run."""
    release: bool
    """Whether it was a release, so that only `model` was loaded."""
    missing: list[str]
    """Names that the state has and the checkpoint lacks. They are as they were."""
    unused: list[str]
    """Names in the checkpoint that no rank asked for."""
    extra_state: ExtraStateReport | None
    warnings: list[str]
    """What is worth logging, such as a fall back to an older step."""


class _Resources:
    """What must be freed, at the latest when Python exits."""

    def __init__(self) -> None:
        self.buffer = StagingBuffer()
        self.pending: PendingSave | None = None
        self._owner = os.getpid()
        try:
            self.sidecar = Sidecar([self.buffer.descriptor], _NODE_FLAGS)
        except BaseException:
            self.buffer.close()
            raise

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        try:
            self.sidecar.close()
        finally:
            self.buffer.close()
        if self.pending and not self.pending.is_watched:
            self.pending.result()


class Checkpointer:
    """Saves and loads the sharded state of a PyTorch job, as distributed checkpoints in the run folder `path`.

    Every rank of `process_group` makes one, and makes the same calls. A call that fails, fails on all ranks.

    Args:
        keep: After each save, remove old steps but for this many complete ones.
        keep_every: With `keep`, also keep multiples of this.
        overwrite: Save even over the steps of a run that this job did not resume.
        sync: Whether a step is made durable before the tracker names it.
        memory: The most bytes of tensor data that the sidecar holds at once.
        threads: The most threads that the sidecar uses.
    """

    def __init__(
        self,
        path: Location,
        *,
        process_group: "dist.ProcessGroup | None" = None,
        keep: int | None = None,
        keep_every: int | None = None,
        overwrite: bool = False,
        sync: bool = True,
        memory: int | None = None,
        threads: int | None = None,
    ) -> None:
        self._ranks = Ranks(process_group)
        self._is_distributed = dist.is_available() and dist.is_initialized()
        self._calling = threading.Lock()
        self._resources = _Resources()
        self._close = weakref.finalize(self, self._resources.close)
        options = given(keep=keep, keepEvery=keep_every, overwrite=overwrite, sync=sync, memory=memory, threads=threads)
        place = {"path": located(path), "rank": self._ranks.rank, "size": self._ranks.size}
        request = {"method": "open", **place, "buffer": self._resources.buffer.descriptor, "options": options}
        try:
            self._resources.sidecar.call("checkpointer", request)
        except BaseException:
            self.close()
            raise

    def can_resume(self) -> bool:
        """Whether the run has a step to load. It first waits for a save that a killed job had handed over."""
        return bool(self._call("can_resume", "canResume", {}, {}))

    def load(
        self,
        state: State,
        *,
        source: Location | None = None,
        iteration: Iteration | None = None,
        fallback: bool = False,
        finetune: bool = False,
        strict: bool = True,
        names: Naming | None = None,
        rules: Rules | None = None,
        reverse: bool | None = None,
        config: Location | None = None,
        cast: bool = False,
        allow: Sequence[str] = (),
        verify: bool | None = None,
        readers: Literal["all", "first", "any"] = "all",
        communicator: Literal["point-to-point", "broadcast"] = "point-to-point",
    ) -> LoadResult:
        """Fills `state` from a checkpoint with any sharding. Tensors are filled in place, and other values replaced.

        Args:
            source: Another run, folder or file, in any format that `convert` reads.
            iteration: A step other than the tracker's.
            fallback: If the tracker's step is not complete, load the newest that is.
            finetune: Load `model` alone, and report iteration 0.
            strict: With `False`, load what fits.
            names: The naming that the state has, such as `transformers`, where the source has another.
            rules: Rules, or a file of them, to run on the source first. `reverse` runs them backwards.
            config: A `config.json`, for a change of names where the source has none.
            cast: Convert between floating dtypes. With `allow=["overflow"]`, even to infinity.
            verify: `True` checks the checksums in a first pass, and `False` not at all.
            readers: With `first`, rank 0 reads for all. With `any`, each file is read by a rank that sees it.
            communicator: How bytes travel when ranks read for each other.
        """
        options = given(
            **{"from": located(source)},
            iteration=_count(iteration),
            fallback=fallback,
            finetune=finetune,
            strict=strict,
            names=names,
            rules=located(rules),
            reverse=reverse,
            config=located(config),
            cast=cast,
            allow=allow,
            verify=verify,
            readers=readers,
            communicator=communicator,
        )
        result = self._call("load", "load", options, Loading(state, self._resources.buffer).handlers())
        extra = result.pop("extraState", None)
        report = extra and ExtraStateReport(extra["loaded"], extra["missingRanks"], extra["unusedRanks"])
        return LoadResult(**result, extra_state=report)

    def save(self, state: State, *, iteration: Iteration, overwrite: bool | None = None) -> None:
        """Saves `state` as a step, and moves the tracker to it. `iteration="release"` saves `model` alone."""
        options = given(iteration=_count(iteration), overwrite=overwrite)
        self._call("save", "save", options, Saving(state, self._resources.buffer).handlers())

    def save_async(self, state: State, *, iteration: Iteration, overwrite: bool | None = None) -> Future[None]:
        """Copies this rank's share of `state`, and leaves the save to the sidecar, which outlives a killed trainer.

        The future is done once the tracker names the step. If it fails and no rank asks it, the next call raises.
        """
        options = given(iteration=_count(iteration), overwrite=overwrite)
        self._call("save_async", "saveAsync", options, Saving(state, self._resources.buffer).handlers())
        self._resources.pending = PendingSave(self._resources.sidecar)
        return self._resources.pending

    def close(self) -> None:
        """Waits for a background save, ends the sidecar, and frees the staging buffer. It needs no other rank."""
        self._close()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, name: str, method: str, options: object, handlers: Mapping[str, Handler]) -> Any:
        if not self._close.alive:
            raise RestitchError("invalid", "the checkpointer is closed")
        if not self._is_distributed and dist.is_available() and dist.is_initialized():
            raise RestitchError("invalid", "the checkpointer was made before `init_process_group`, and knows no ranks")
        if not self._calling.acquire(blocking=False):
            raise RestitchError("invalid", "another call is running")
        try:
            with self._ranks.together(name), torch.no_grad():
                self._settle(name)
                collectives: dict[str, Handler] = {"route": self._route, "exchange": self._ranks.exchange_bytes}
                request = {"method": method, "options": options}
                return self._resources.sidecar.call("checkpointer", request, handlers={**collectives, **handlers})
        finally:
            self._resources.buffer.end_call()
            self._calling.release()

    def _route(self, request: Mapping[str, Any]) -> list[bytes]:
        return self._ranks.route(request["operation"], [(it.get("to"), it["bytes"]) for it in request["messages"]])

    def _settle(self, call: str) -> None:
        """Waits for a background save. Its failure is raised on all ranks, unless one has asked its future."""
        pending = self._resources.pending
        error = pending.failure() if pending else None
        self._resources.pending = None
        own = [(None, failed_on("the background save", self._ranks.rank, error))] if error else []
        if failures := self._ranks.route(call, own):
            watchers = self._ranks.route(call, [(None, True)] if error and pending and pending.is_watched else [])
            if not watchers:
                raise failures[0]


def _count(iteration: Any) -> object:
    """A step that numpy or torch counted is as good as an `int`. The sidecar refuses what is no count."""
    return operator.index(iteration) if hasattr(iteration, "__index__") else iteration
