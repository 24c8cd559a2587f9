"""The library's functions on files. Each takes the command's flags as keyword arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import types
from ._mirror import call_library, to_path, to_result, to_source
from .types import StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack


def convert(
    source: StrPath | Sequence[StrPath], destination: StrPath, **options: Unpack[types.ConvertOptions]
) -> types.ConvertResult:
    """Converts a checkpoint to another format or layout. The destination appears whole or not at all."""
    args = [to_source(source), to_path(destination)]
    return call_library("convert", args, options, types.ConvertOptions, types.ConvertResult)


def import_checkpoint(source: StrPath, **options: Unpack[types.ImportOptions]) -> types.ImportResult:
    """Converts a published model for a trainer, once: a second call finds it in the cache."""
    return call_library("importCheckpoint", [to_path(source)], options, types.ImportOptions, types.ImportResult)


def verify(path: StrPath, **options: Unpack[types.VerifyOptions]) -> types.VerifyResult:
    """Checks whether a checkpoint is sound. Damage is in the result, and raises nothing."""
    return call_library("verify", [to_path(path)], options, types.VerifyOptions, types.VerifyResult)


def diff(a: StrPath, b: StrPath, **options: Unpack[types.DiffOptions]) -> types.DiffResult:
    """Compares two checkpoints of any formats and layouts."""
    return call_library("diff", [to_path(a), to_path(b)], options, types.DiffOptions, types.DiffResult)


def repair(source: StrPath, destination: StrPath, **options: Unpack[types.RepairOptions]) -> types.RepairResult:
    """Writes a copy of a DCP checkpoint whose index is lost, with one made from another step's."""
    args = [to_path(source), to_path(destination)]
    return call_library("repair", args, options, types.RepairOptions, types.RepairResult)


def latest(run: StrPath, **options: Unpack[types.LatestOptions]) -> types.LatestResult:
    """Finds the newest step of a run folder that is complete, whatever the tracker says."""
    return call_library("latest", [to_path(run)], options, types.LatestOptions, types.LatestResult)


def prune(run: StrPath, **options: Unpack[types.PruneOptions]) -> types.PruneResult:
    """Removes old steps of a run folder, once a kept step has passed its checksums."""
    return call_library("prune", [to_path(run)], options, types.PruneOptions, types.PruneResult)


def steps(run: StrPath, **options: Unpack[types.StepsOptions]) -> types.StepsResult:
    """Lists the steps of a run folder. With `stats`, it also names the steps and tensors that stand out."""
    return call_library("steps", [to_path(run)], options, types.StepsOptions, types.StepsResult)


def watch(run: StrPath, destination: StrPath, **options: Unpack[types.WatchOptions]) -> types.WatchResult:
    """Converts each step of a run as it becomes complete. Without `once`, it runs until Ctrl-C or `on_step` raises."""
    on_step = options.pop("on_step", None)

    def tell(sent: Mapping[str, Any]) -> None:
        if on_step:
            on_step(to_result(types.WatchedStep, sent))

    args = [to_path(run), to_path(destination)]
    return call_library("watch", args, options, types.WatchOptions, types.WatchResult, {"step": tell})


def average(
    sources: StrPath | Sequence[StrPath], destination: StrPath, **options: Unpack[types.AverageOptions]
) -> types.AverageResult:
    """Averages the weights of several checkpoints, or of the `last` steps of a run folder."""
    args = [to_source(sources), to_path(destination)]
    return call_library("average", args, options, types.AverageOptions, types.AverageResult)
