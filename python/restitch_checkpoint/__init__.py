"""Convert, reshard, save and load the checkpoints of large-model training."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._errors import ErrorCode, RestitchError
from ._operations import average, convert, diff, import_checkpoint, latest, prune, repair, steps, verify, watch

if TYPE_CHECKING:
    from ._checkpoint import Checkpoint as Checkpoint
    from ._checkpoint import open as open
    from ._lazy_tensor import LazyTensor as LazyTensor
    from ._reader import CheckpointReader as CheckpointReader
    from ._training.checkpointer import Checkpointer as Checkpointer
    from ._training.checkpointer import ExtraStateReport as ExtraStateReport
    from ._training.checkpointer import LoadResult as LoadResult
    from ._training.reshard import ReshardPlan as ReshardPlan
    from ._training.reshard import plan_reshard as plan_reshard
    from ._training.shards import Shard as Shard

__all__ = [
    "ErrorCode",
    "RestitchError",
    "average",
    "convert",
    "diff",
    "import_checkpoint",
    "latest",
    "prune",
    "repair",
    "steps",
    "verify",
    "watch",
]

# These need numpy or torch, which take long to import, and torch may not be installed.
_LAZY = {
    "Checkpoint": "._checkpoint",
    "CheckpointReader": "._reader",
    "LazyTensor": "._lazy_tensor",
    "open": "._checkpoint",
    "Checkpointer": "._training.checkpointer",
    "ExtraStateReport": "._training.checkpointer",
    "LoadResult": "._training.checkpointer",
    "ReshardPlan": "._training.reshard",
    "plan_reshard": "._training.reshard",
    "Shard": "._training.shards",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]
