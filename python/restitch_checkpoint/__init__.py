"""Convert, reshard, save and load the checkpoints of large-model training."""

from ._errors import ErrorCode, RestitchError

__all__ = [
    "ErrorCode",
    "RestitchError",
]
