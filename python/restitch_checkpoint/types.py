# Generated from the TypeScript by `npm run update:api`. Do not edit.
# ruff: noqa: E501
# fmt: off
"""The options and results of restitch's functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypedDict

StrPath = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a job has come."""
    bytes_done: int
    """Bytes written so far; or read, in a job that writes nothing."""
    bytes_total: int
    """Bytes in all."""
    stage: Literal["download", "measure"] | None = None
    """Set while sources are downloaded, or read for their scales and norms. The job proper then counts from 0 again."""


class OpenOptions(TypedDict, total=False):
    """Options of `open`."""
    iteration: Literal["release"] | int | None
    """Which step of a run folder. By default, the one its tracker names."""
    raw: bool | None
    """Give keys as they are stored, rather than global tensors under their logical names."""
    check: bool | None
    """Whether reads check stored checksums, wherever they take a whole stored item. The default is True."""
    rules: StrPath | Sequence[Mapping[str, Any]] | None
    """A YAML or JSON file of rules, or the rules themselves. They run in order, and optimizer state follows its weight."""
    reverse: bool | None
    """Run the rules backwards, last first."""


class ConvertOptionsDistributed(TypedDict):
    rank: int
    world_size: int


class ConvertOptions(TypedDict, total=False):
    """Options of `convert`."""
    to: Literal["dcp", "deepspeed", "hf", "megatron", "megatron-torch", "orbax", "paddle", "peft", "safetensors", "torch"] | None
    """The format to write. A destination that ends in `.safetensors`, `.pt`, `.pdparams` or the like implies it."""
    iteration: Literal["release"] | int | None
    """Which step of a run folder. By default, the one its tracker names."""
    allow: Sequence[Literal["architecture", "misfit", "optimizer-settings", "overflow", "unloadable", "untransposed", "vocabulary-cut"]] | None
    """Lossy outputs to accept, each of which is otherwise refused."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are written."""
    tokenizer: StrPath | bool | None
    """A folder whose tokenizer replaces the source's, or `False` to leave the tokenizer behind."""
    source_ranks: int | None
    """How many ranks saved the source, which `HuggingFaceStorageWriter` does not record. Another count is an error."""
    strip_prefix: str | None
    """Remove this from the names that begin with it."""
    dtype: Literal["bfloat16", "float16", "float32", "float64"] | None
    """Round floating weights to this dtype, as torch does. Optimizer state is never cast."""
    merge_lora: StrPath | bool | None
    """Fold a LoRA adapter into the weights: the one at this path, or with `True` the one inside the source. The output
    then holds weights only."""
    dequantize: bool | None
    """Multiply float8 or MXFP4 weights by their scales, and store them as `dtype`, or else as the config's."""
    fill_from: str | None
    """A base model that supplies the weights which the source lacks, and its config if the source has none."""
    check: bool | None
    """Whether to check the source's stored checksums. The default is True."""
    include: Sequence[str] | None
    """Take only what matches one of these."""
    exclude: Sequence[str] | None
    """Leave out what matches one of these."""
    weights_only: bool | None
    """Take the model's weights, and no optimizer or other state."""
    rules: StrPath | Sequence[Mapping[str, Any]] | None
    """A YAML or JSON file of rules, or the rules themselves. They run in order, and optimizer state follows its weight."""
    reverse: bool | None
    """Run the rules backwards, last first."""
    ranks: int | None
    """For `dcp` and `paddle`: cut each tensor as this many FSDP ranks would. By default, as many as wrote the source."""
    release: bool | None
    """For `dcp`: write a run folder whose `release` step holds the weights alone, nested under `model`."""
    config: StrPath | None
    """A Hugging Face `config.json`, or a folder with one. A tokenizer beside it comes too, if the source has none."""
    names: Literal["hf", "megatron", "torchtitan", "torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4", "transformers"] | None
    """For formats that take any names: give a known model family's weights and optimizer state these. By default names
    are kept, except that `release` and `config` turn Megatron's into those of `transformers`."""
    max_shard_size: int | None
    """For `hf`: the most bytes in one file, unless a single tensor is larger. The default is 5 GB."""
    quantize: Literal["fp8"] | None
    """For `hf`: store linear layers as block-scaled float8, in the scheme of the config if it has one."""
    tp: int | None
    """For `megatron` and `megatron-torch`: the tensor-parallel degree. Each degree is by default the source's."""
    pp: int | None
    """The pipeline-parallel degree."""
    vpp: int | None
    """The number of virtual stages on each pipeline rank."""
    pipeline_layout: str | None
    """Megatron's layout of uneven stages, such as `Et|ttL`. Without `pp` or `vpp`, each stage is a pipeline rank."""
    ep: int | None
    """The expert-parallel degree."""
    dp: int | None
    """The data-parallel degree. Left out, it grows to a multiple of `ep` where it must."""
    spec: Literal["local", "te"] | None
    """Whose names for the norms to write: Transformer Engine's or Megatron's own. By default the source's, else `te`."""
    dry_run: bool | None
    """Plan and report, and write nothing."""
    overwrite: bool | None
    """Replace an existing destination, once the new one is complete."""
    sync: bool | None
    """Whether to wait until the output is on disk. The default is True."""
    resume: bool | None
    """Keep the files that a killed run of the same conversion finished; and keep this run's, should it fail."""
    restart: bool | None
    """With `resume` or `distributed`: discard the unfinished work of a different conversion to this destination."""
    distributed: bool | ConvertOptionsDistributed | None
    """Write only this rank's share of the files. Every rank makes the same call, at any time, and the last to finish
    commits. `True` takes the rank and the world size from the launcher."""
    world_size: int | None
    """The number of ranks, for a launcher that does not say."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""


@dataclass(frozen=True, kw_only=True)
class ConvertResultFile:
    name: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Omission:
    """Something of the source that the output does not hold."""
    name: str
    """Its name in the source, or its path there if it is a file."""
    kind: Literal["file", "object", "tensor"]
    reason: str


@dataclass(frozen=True, kw_only=True)
class ConvertResult:
    """What `convert` wrote, or in a dry run would write."""
    from_: str
    """The source's format."""
    to: Literal["dcp", "deepspeed", "hf", "megatron", "megatron-torch", "orbax", "paddle", "peft", "safetensors", "torch"]
    """The output's format."""
    files: list[ConvertResultFile]
    """The files, by their path inside the destination; a destination that is one file has its own name."""
    bytes: int
    """The size of all the files together."""
    omitted: list[Omission]
    """Everything in the source that the output does not hold, each with the reason."""
    warnings: list[str]
    """What else the user should know."""
    resumed_files: int
    """How many of its files an earlier run had finished."""
    pending_ranks: list[int]
    """In a distributed conversion, the ranks that had not finished when this one did. The output waits for them."""


class ImportOptionsDistributed(TypedDict):
    rank: int
    world_size: int


class ImportOptions(TypedDict, total=False):
    """Options of `import_checkpoint`. `to` is `megatron`, unless the name of `output` implies another format."""
    output: StrPath | None
    """Where to write. By default, a place in the import cache."""
    family: str | None
    """Whose importer to use. By default, the one for the `model_type` in the source's config."""
    to: Literal["dcp", "deepspeed", "hf", "megatron", "megatron-torch", "orbax", "paddle", "peft", "safetensors", "torch"] | None
    """The format to write. A destination that ends in `.safetensors`, `.pt`, `.pdparams` or the like implies it."""
    iteration: Literal["release"] | int | None
    """Which step of a run folder. By default, the one its tracker names."""
    allow: Sequence[Literal["architecture", "misfit", "optimizer-settings", "overflow", "unloadable", "untransposed", "vocabulary-cut"]] | None
    """Lossy outputs to accept, each of which is otherwise refused."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are written."""
    tokenizer: StrPath | bool | None
    """A folder whose tokenizer replaces the source's, or `False` to leave the tokenizer behind."""
    source_ranks: int | None
    """How many ranks saved the source, which `HuggingFaceStorageWriter` does not record. Another count is an error."""
    strip_prefix: str | None
    """Remove this from the names that begin with it."""
    dtype: Literal["bfloat16", "float16", "float32", "float64"] | None
    """Round floating weights to this dtype, as torch does. Optimizer state is never cast."""
    merge_lora: StrPath | bool | None
    """Fold a LoRA adapter into the weights: the one at this path, or with `True` the one inside the source. The output
    then holds weights only."""
    dequantize: bool | None
    """Multiply float8 or MXFP4 weights by their scales, and store them as `dtype`, or else as the config's."""
    fill_from: str | None
    """A base model that supplies the weights which the source lacks, and its config if the source has none."""
    check: bool | None
    """Whether to check the source's stored checksums. The default is True."""
    include: Sequence[str] | None
    """Take only what matches one of these."""
    exclude: Sequence[str] | None
    """Leave out what matches one of these."""
    weights_only: bool | None
    """Take the model's weights, and no optimizer or other state."""
    rules: StrPath | Sequence[Mapping[str, Any]] | None
    """A YAML or JSON file of rules, or the rules themselves. They run in order, and optimizer state follows its weight."""
    reverse: bool | None
    """Run the rules backwards, last first."""
    ranks: int | None
    """For `dcp` and `paddle`: cut each tensor as this many FSDP ranks would. By default, as many as wrote the source."""
    release: bool | None
    """For `dcp`: write a run folder whose `release` step holds the weights alone, nested under `model`."""
    config: StrPath | None
    """A Hugging Face `config.json`, or a folder with one. A tokenizer beside it comes too, if the source has none."""
    names: Literal["hf", "megatron", "torchtitan", "torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4", "transformers"] | None
    """For formats that take any names: give a known model family's weights and optimizer state these. By default names
    are kept, except that `release` and `config` turn Megatron's into those of `transformers`."""
    max_shard_size: int | None
    """For `hf`: the most bytes in one file, unless a single tensor is larger. The default is 5 GB."""
    quantize: Literal["fp8"] | None
    """For `hf`: store linear layers as block-scaled float8, in the scheme of the config if it has one."""
    tp: int | None
    """For `megatron` and `megatron-torch`: the tensor-parallel degree. Each degree is by default the source's."""
    pp: int | None
    """The pipeline-parallel degree."""
    vpp: int | None
    """The number of virtual stages on each pipeline rank."""
    pipeline_layout: str | None
    """Megatron's layout of uneven stages, such as `Et|ttL`. Without `pp` or `vpp`, each stage is a pipeline rank."""
    ep: int | None
    """The expert-parallel degree."""
    dp: int | None
    """The data-parallel degree. Left out, it grows to a multiple of `ep` where it must."""
    spec: Literal["local", "te"] | None
    """Whose names for the norms to write: Transformer Engine's or Megatron's own. By default the source's, else `te`."""
    dry_run: bool | None
    """Plan and report, and write nothing."""
    overwrite: bool | None
    """Replace an existing destination, once the new one is complete."""
    sync: bool | None
    """Whether to wait until the output is on disk. The default is True."""
    resume: bool | None
    """Keep the files that a killed run of the same conversion finished; and keep this run's, should it fail."""
    restart: bool | None
    """With `resume` or `distributed`: discard the unfinished work of a different conversion to this destination."""
    distributed: bool | ImportOptionsDistributed | None
    """Write only this rank's share of the files. Every rank makes the same call, at any time, and the last to finish
    commits. `True` takes the rank and the world size from the launcher."""
    world_size: int | None
    """The number of ranks, for a launcher that does not say."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""


@dataclass(frozen=True, kw_only=True)
class ImportResultFile:
    name: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class ImportResult:
    """What `import_checkpoint` made or found."""
    path: str
    """The imported checkpoint."""
    cached: bool
    """Whether it was there already, so that nothing was written."""
    from_: str
    """The source's format."""
    to: Literal["dcp", "deepspeed", "hf", "megatron", "megatron-torch", "orbax", "paddle", "peft", "safetensors", "torch"]
    """The output's format."""
    files: list[ImportResultFile]
    """The files, by their path inside the destination; a destination that is one file has its own name."""
    bytes: int
    """The size of all the files together."""
    omitted: list[Omission]
    """Everything in the source that the output does not hold, each with the reason."""
    warnings: list[str]
    """What else the user should know."""
    resumed_files: int
    """How many of its files an earlier run had finished."""
    pending_ranks: list[int]
    """In a distributed conversion, the ranks that had not finished when this one did. The output waits for them."""


class VerifyOptions(TypedDict, total=False):
    """Options of `verify`."""
    iteration: Literal["release"] | int | None
    """Which step of a run folder. By default, the one its tracker names."""
    values: bool | None
    """Whether to look for NaN and infinity. The default is True."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are read."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""


@dataclass(frozen=True, kw_only=True)
class Box:
    """A rectangular region of a tensor."""
    offset: list[int]
    """The index of its first element on each axis."""
    size: list[int]
    """Its length on each axis."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One piece of damage."""
    kind: Literal["checksum", "coverage", "masters", "mixed-steps", "non-finite", "param-groups", "placeholder", "replicas", "stale-weights", "tracker", "unreadable"]
    """What kind of damage it is."""
    reason: str
    """What is wrong, without the file, the tensor or the region."""
    file: str
    """The file or folder at fault."""
    tensor: str | None = None
    """The tensor or object that is affected."""
    region: Box | None = None
    """The elements that are affected."""
    hint: str | None = None
    """A likely cause, or what to try."""


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    """What `verify` found."""
    ok: bool
    """Whether there are no findings."""
    path: str
    """The file or folder that was checked: in a run folder, that of the step."""
    tensors: int
    """How many tensors it holds."""
    checksummed_bytes: int
    """How many stored bytes were held against a recorded CRC."""
    findings: list[Finding]
    """All the damage."""
    warnings: list[str]
    """Oddities that a sound checkpoint can have too."""
    unchecked: list[str]
    """What could not be checked."""
    format: str | None = None
    """Its format, if it opened."""


class DiffOptions(TypedDict, total=False):
    """Options of `diff`. With a tolerance, floating dtypes may differ too."""
    include: Sequence[str] | None
    """Compare only the names that match one of these. `*` also matches dots."""
    weights_only: bool | None
    """Compare the models' weights alone, under the names and in the form that `convert` gives them for Hugging Face."""
    iteration: Literal["release"] | int | None
    """Which step of each side that is a run folder. By default, the one its tracker names."""
    check: bool | None
    """Whether to check stored checksums. The default is True."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are read."""
    atol: float | None
    """The absolute tolerance. The default is 0."""
    rtol: float | None
    """The tolerance relative to the second value. The default is 0."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""


@dataclass(frozen=True, kw_only=True)
class GreatestDifference:
    """The greatest difference between two tensors by some measure."""
    value: float
    """How large it is. A NaN or an infinity on one side alone makes it infinite."""
    at: list[int]
    """The index of the first element with that difference."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One way in which something that both checkpoints hold differs."""
    name: str
    """The tensor's or object's name."""
    kind: Literal["dtype", "object", "shape", "values"]
    """`object` also covers a name that is a tensor on one side only."""
    a: str | None = None
    """What the first checkpoint has, as text."""
    b: str | None = None
    """What the second has."""
    count: int | None = None
    """How many elements are not within the tolerance."""
    total: int | None = None
    """How many elements there are."""
    absolute: GreatestDifference | None = None
    """The greatest `|a - b|` among those that count."""
    relative: GreatestDifference | None = None
    """The greatest `|a - b| / |b|` among them."""


@dataclass(frozen=True, kw_only=True)
class DiffResult:
    """What `diff` found."""
    equal: bool
    """Whether nothing differs, nothing is on one side only, and nothing is damaged."""
    compared: int
    """How many tensors and objects both sides hold."""
    only_in_a: list[str]
    """The names that only the first checkpoint has."""
    only_in_b: list[str]
    """The names that only the second has."""
    differences: list[Difference]
    """Worst first: shapes, then values by their greatest absolute difference, then dtypes, then objects."""
    findings: list[Finding]
    """Damage met on the way. What it makes unreadable is not compared."""
    warnings: list[str]
    """What else the user should know."""


class _RequiredRepairOptions(TypedDict):
    index_from: StrPath
    """Another step of the same run, whose index is intact."""


class RepairOptions(_RequiredRepairOptions, total=False):
    """Options of `repair`."""
    overwrite: bool | None
    """Replace an existing destination, once the new one is complete."""
    sync: bool | None
    """Whether to wait until the output is on disk. The default is True."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are checked, and again as they are written."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""


@dataclass(frozen=True, kw_only=True)
class RepairResult:
    """What `repair` wrote."""
    items: int
    """How many stored items the new index lists."""
    bytes: int
    """The size of the new folder."""
    warnings: list[str]
    """What else the user should know."""


class LatestOptions(TypedDict, total=False):
    """Options of `latest`."""
    verify: bool | None
    """Read each candidate in full, and take only one that passes `verify`. `values: True` implies it."""
    values: bool | None
    """Whether to look for NaN and infinity. The default is True."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are read."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""


@dataclass(frozen=True, kw_only=True)
class ExplainedStep:
    """A step, and why a job treated it as it did."""
    reason: str
    """Why it was passed over, or kept."""
    iteration: Literal["release"] | int
    """Its number, or `release`."""
    path: str
    """Its folder."""


@dataclass(frozen=True, kw_only=True)
class LatestResult:
    """What `latest` found. `iteration` and `path` are missing if no step is complete."""
    skipped: list[ExplainedStep]
    """The newer steps that are not complete, newest first."""
    iteration: Literal["release"] | int | None = None
    """Its number, or `release`."""
    path: str | None = None
    """Its folder."""


class _RequiredPruneOptions(TypedDict):
    keep: int
    """Keep this many complete steps, counting back from the tracker's."""


class PruneOptions(_RequiredPruneOptions, total=False):
    """Options of `prune`."""
    keep_every: int | None
    """Also keep each step whose iteration is a multiple of this."""
    check: bool | None
    """Whether a kept step must pass `verify` before any other goes. The default is True."""
    dry_run: bool | None
    """Say what would be removed, and remove nothing."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are read."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""


@dataclass(frozen=True, kw_only=True)
class RunStep:
    """A step of a run folder."""
    iteration: Literal["release"] | int
    """Its number, or `release`."""
    path: str
    """Its folder."""


@dataclass(frozen=True, kw_only=True)
class PruneResult:
    """What `prune` did, or in a dry run would do. Both lists are oldest first."""
    removed: list[RunStep]
    """The steps that are gone."""
    kept: list[ExplainedStep]
    """The steps that stay, each with the reason."""
    bytes: int
    """The size of the removed steps together."""


class StepsOptions(TypedDict, total=False):
    """Options of `steps`."""
    stats: bool | Sequence[str] | None
    """Read every complete step's weights, or those that match these patterns, and give their statistics."""
    check: bool | None
    """Whether `stats` checks stored checksums. The default is True."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are read, anew for each few steps."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""


@dataclass(frozen=True, kw_only=True)
class Alarm:
    """A tensor that stands out at a step."""
    iteration: Literal["release"] | int
    tensor: str
    kind: Literal["change", "greatest", "non-finite", "second-moment"]
    """Which figure stands out."""
    reason: str
    """The same, in words."""
    ratio: float | None = None
    """How many times its usual size that figure is."""


@dataclass(frozen=True, kw_only=True)
class TensorStatistics:
    """One weight at one step. NaNs and infinities are counted, and left out of the other figures."""
    name: str
    dtype: Literal["bfloat16", "bool", "complex128", "complex32", "complex64", "float16", "float32", "float4_e2m1fn_x2", "float64", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "int16", "int32", "int64", "int8", "uint16", "uint32", "uint64", "uint8"]
    count: int
    """How many elements it has."""
    rms: float
    """The root of its mean square."""
    greatest: float
    """The greatest magnitude."""
    nan: int
    infinite: int
    change: float | None = None
    """`‖now - before‖ / ‖before‖`. Missing where the complete step before has no such tensor, or only zeros."""
    second_moment: float | None = None
    """The RMS of Adam's second moment, where the step holds that by parameter name."""


@dataclass(frozen=True, kw_only=True)
class ListedStep:
    """A step of a run, as `steps` lists it."""
    state: Literal["complete", "damaged", "unfinished", "unsupported"]
    """An unfinished step is being saved, or its save was cut short. An unsupported one is in no format that can be read."""
    bytes: int
    """The size of all its files together."""
    iteration: Literal["release"] | int
    """Its number, or `release`."""
    path: str
    """Its folder."""
    tensors: list[TensorStatistics] | None = None
    """With `stats`, for a complete step."""
    reason: str | None = None
    """Why it is not complete."""
    time: str | None = None
    """When a file of it was last written, in ISO 8601."""


@dataclass(frozen=True, kw_only=True)
class StepsResult:
    """What `steps` found."""
    steps: list[ListedStep]
    """Oldest first."""
    alarms: list[Alarm] | None = None
    """With `stats`: the steps and tensors that stand out, the likeliest cause of trouble first."""


@dataclass(frozen=True, kw_only=True)
class WatchedStep:
    """What became of a step."""
    status: Literal["converted", "damaged", "failed", "removed", "skipped", "unfinished"]
    """`skipped` was converted before. Only `once` reports `unfinished`. A `failed` step is sound, but was refused."""
    iteration: Literal["release"] | int
    """Its number, or `release`."""
    path: str
    """Its folder."""
    destination: str | None = None
    """Its export, if there is one."""
    reason: str | None = None
    """Why it was not converted."""
    result: ConvertResult | None = None
    """What its conversion returned."""


@dataclass(frozen=True, kw_only=True)
class WatchResult:
    """What `watch` did, with `once`."""
    steps: list[WatchedStep]
    """In the order in which they were reported."""


class WatchOptionsDistributed(TypedDict):
    rank: int
    world_size: int


class WatchOptions(TypedDict, total=False):
    """Options of `watch`. With `overwrite`, a step that is newer than its export is converted again."""
    every: int | None
    """Take only the steps whose iteration is a multiple of this."""
    once: bool | None
    """Convert the steps that are there, and return."""
    interval: float | None
    """The seconds between looks at the run. The default is 1."""
    on_step: Callable[[WatchedStep], object] | None
    """Called, and awaited, once it is clear what becomes of a step."""
    release: bool | None
    """For `dcp`: write a run folder whose `release` step holds the weights alone, nested under `model`."""
    ranks: int | None
    """For `dcp` and `paddle`: cut each tensor as this many FSDP ranks would. By default, as many as wrote the source."""
    config: StrPath | None
    """A Hugging Face `config.json`, or a folder with one. A tokenizer beside it comes too, if the source has none."""
    names: Literal["hf", "megatron", "torchtitan", "torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4", "transformers"] | None
    """For formats that take any names: give a known model family's weights and optimizer state these. By default names
    are kept, except that `release` and `config` turn Megatron's into those of `transformers`."""
    max_shard_size: int | None
    """For `hf`: the most bytes in one file, unless a single tensor is larger. The default is 5 GB."""
    quantize: Literal["fp8"] | None
    """For `hf`: store linear layers as block-scaled float8, in the scheme of the config if it has one."""
    tp: int | None
    """For `megatron` and `megatron-torch`: the tensor-parallel degree. Each degree is by default the source's."""
    pp: int | None
    """The pipeline-parallel degree."""
    vpp: int | None
    """The number of virtual stages on each pipeline rank."""
    pipeline_layout: str | None
    """Megatron's layout of uneven stages, such as `Et|ttL`. Without `pp` or `vpp`, each stage is a pipeline rank."""
    ep: int | None
    """The expert-parallel degree."""
    dp: int | None
    """The data-parallel degree. Left out, it grows to a multiple of `ep` where it must."""
    spec: Literal["local", "te"] | None
    """Whose names for the norms to write: Transformer Engine's or Megatron's own. By default the source's, else `te`."""
    reverse: bool | None
    """Run the rules backwards, last first."""
    dtype: Literal["bfloat16", "float16", "float32", "float64"] | None
    """Round floating weights to this dtype, as torch does. Optimizer state is never cast."""
    check: bool | None
    """Whether to check the source's stored checksums. The default is True."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are written."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""
    to: Literal["dcp", "deepspeed", "hf", "megatron", "megatron-torch", "orbax", "paddle", "peft", "safetensors", "torch"] | None
    """The format to write. A destination that ends in `.safetensors`, `.pt`, `.pdparams` or the like implies it."""
    allow: Sequence[Literal["architecture", "misfit", "optimizer-settings", "overflow", "unloadable", "untransposed", "vocabulary-cut"]] | None
    """Lossy outputs to accept, each of which is otherwise refused."""
    tokenizer: StrPath | bool | None
    """A folder whose tokenizer replaces the source's, or `False` to leave the tokenizer behind."""
    source_ranks: int | None
    """How many ranks saved the source, which `HuggingFaceStorageWriter` does not record. Another count is an error."""
    strip_prefix: str | None
    """Remove this from the names that begin with it."""
    merge_lora: StrPath | bool | None
    """Fold a LoRA adapter into the weights: the one at this path, or with `True` the one inside the source. The output
    then holds weights only."""
    dequantize: bool | None
    """Multiply float8 or MXFP4 weights by their scales, and store them as `dtype`, or else as the config's."""
    fill_from: str | None
    """A base model that supplies the weights which the source lacks, and its config if the source has none."""
    include: Sequence[str] | None
    """Take only what matches one of these."""
    exclude: Sequence[str] | None
    """Leave out what matches one of these."""
    weights_only: bool | None
    """Take the model's weights, and no optimizer or other state."""
    rules: StrPath | Sequence[Mapping[str, Any]] | None
    """A YAML or JSON file of rules, or the rules themselves. They run in order, and optimizer state follows its weight."""
    dry_run: bool | None
    """Plan and report, and write nothing."""
    overwrite: bool | None
    """Replace an existing destination, once the new one is complete."""
    sync: bool | None
    """Whether to wait until the output is on disk. The default is True."""
    resume: bool | None
    """Keep the files that a killed run of the same conversion finished; and keep this run's, should it fail."""
    restart: bool | None
    """With `resume` or `distributed`: discard the unfinished work of a different conversion to this destination."""
    distributed: bool | WatchOptionsDistributed | None
    """Write only this rank's share of the files. Every rank makes the same call, at any time, and the last to finish
    commits. `True` takes the rank and the world size from the launcher."""
    world_size: int | None
    """The number of ranks, for a launcher that does not say."""


class AverageOptionsDistributed(TypedDict):
    rank: int
    world_size: int


class AverageOptions(TypedDict, total=False):
    """Options of `average`. With neither `weights` nor `ema`, all sources count alike."""
    last: int | None
    """Take this many complete steps of one run folder, counting back from `iteration` or the tracker's."""
    weights: Sequence[float] | None
    """How much each source counts, oldest first. They are scaled to a sum of 1."""
    ema: float | None
    """Start from the first source, and take in each later one as `ema × average + (1 - ema) × source`."""
    to: Literal["dcp", "deepspeed", "hf", "megatron", "megatron-torch", "orbax", "paddle", "peft", "safetensors", "torch"] | None
    """The format to write. A destination that ends in `.safetensors`, `.pt`, `.pdparams` or the like implies it."""
    iteration: Literal["release"] | int | None
    """Which step of a run folder. By default, the one its tracker names."""
    allow: Sequence[Literal["architecture", "misfit", "optimizer-settings", "overflow", "unloadable", "untransposed", "vocabulary-cut"]] | None
    """Lossy outputs to accept, each of which is otherwise refused."""
    on_progress: Callable[[Progress], object] | None
    """Called as bytes are written."""
    tokenizer: StrPath | bool | None
    """A folder whose tokenizer replaces the source's, or `False` to leave the tokenizer behind."""
    source_ranks: int | None
    """How many ranks saved the source, which `HuggingFaceStorageWriter` does not record. Another count is an error."""
    strip_prefix: str | None
    """Remove this from the names that begin with it."""
    dtype: Literal["bfloat16", "float16", "float32", "float64"] | None
    """Round floating weights to this dtype, as torch does. Optimizer state is never cast."""
    merge_lora: StrPath | bool | None
    """Fold a LoRA adapter into the weights: the one at this path, or with `True` the one inside the source. The output
    then holds weights only."""
    dequantize: bool | None
    """Multiply float8 or MXFP4 weights by their scales, and store them as `dtype`, or else as the config's."""
    fill_from: str | None
    """A base model that supplies the weights which the source lacks, and its config if the source has none."""
    check: bool | None
    """Whether to check the source's stored checksums. The default is True."""
    include: Sequence[str] | None
    """Take only what matches one of these."""
    exclude: Sequence[str] | None
    """Leave out what matches one of these."""
    weights_only: bool | None
    """Take the model's weights, and no optimizer or other state."""
    rules: StrPath | Sequence[Mapping[str, Any]] | None
    """A YAML or JSON file of rules, or the rules themselves. They run in order, and optimizer state follows its weight."""
    reverse: bool | None
    """Run the rules backwards, last first."""
    ranks: int | None
    """For `dcp` and `paddle`: cut each tensor as this many FSDP ranks would. By default, as many as wrote the source."""
    release: bool | None
    """For `dcp`: write a run folder whose `release` step holds the weights alone, nested under `model`."""
    config: StrPath | None
    """A Hugging Face `config.json`, or a folder with one. A tokenizer beside it comes too, if the source has none."""
    names: Literal["hf", "megatron", "torchtitan", "torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4", "transformers"] | None
    """For formats that take any names: give a known model family's weights and optimizer state these. By default names
    are kept, except that `release` and `config` turn Megatron's into those of `transformers`."""
    max_shard_size: int | None
    """For `hf`: the most bytes in one file, unless a single tensor is larger. The default is 5 GB."""
    quantize: Literal["fp8"] | None
    """For `hf`: store linear layers as block-scaled float8, in the scheme of the config if it has one."""
    tp: int | None
    """For `megatron` and `megatron-torch`: the tensor-parallel degree. Each degree is by default the source's."""
    pp: int | None
    """The pipeline-parallel degree."""
    vpp: int | None
    """The number of virtual stages on each pipeline rank."""
    pipeline_layout: str | None
    """Megatron's layout of uneven stages, such as `Et|ttL`. Without `pp` or `vpp`, each stage is a pipeline rank."""
    ep: int | None
    """The expert-parallel degree."""
    dp: int | None
    """The data-parallel degree. Left out, it grows to a multiple of `ep` where it must."""
    spec: Literal["local", "te"] | None
    """Whose names for the norms to write: Transformer Engine's or Megatron's own. By default the source's, else `te`."""
    dry_run: bool | None
    """Plan and report, and write nothing."""
    overwrite: bool | None
    """Replace an existing destination, once the new one is complete."""
    sync: bool | None
    """Whether to wait until the output is on disk. The default is True."""
    resume: bool | None
    """Keep the files that a killed run of the same conversion finished; and keep this run's, should it fail."""
    restart: bool | None
    """With `resume` or `distributed`: discard the unfinished work of a different conversion to this destination."""
    distributed: bool | AverageOptionsDistributed | None
    """Write only this rank's share of the files. Every rank makes the same call, at any time, and the last to finish
    commits. `True` takes the rank and the world size from the launcher."""
    world_size: int | None
    """The number of ranks, for a launcher that does not say."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""


@dataclass(frozen=True, kw_only=True)
class AverageResultFile:
    name: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class AverageResult:
    """What `average` wrote, or in a dry run would write."""
    sources: list[str]
    """The checkpoints that were averaged, in order."""
    from_: str
    """The source's format."""
    to: Literal["dcp", "deepspeed", "hf", "megatron", "megatron-torch", "orbax", "paddle", "peft", "safetensors", "torch"]
    """The output's format."""
    files: list[AverageResultFile]
    """The files, by their path inside the destination; a destination that is one file has its own name."""
    bytes: int
    """The size of all the files together."""
    omitted: list[Omission]
    """Everything in the source that the output does not hold, each with the reason."""
    warnings: list[str]
    """What else the user should know."""
    resumed_files: int
    """How many of its files an earlier run had finished."""
    pending_ranks: list[int]
    """In a distributed conversion, the ranks that had not finished when this one did. The output waits for them."""


class ReaderOptions(TypedDict, total=False):
    """Options of `CheckpointReader`."""
    weights_only: bool | None
    """Whether only weights will be loaded, so that optimizer state need not follow a change of names."""
    check: bool | None
    """Whether to check stored checksums. The default is True."""
    config: StrPath | None
    """A Hugging Face `config.json`, or a folder with one, for a change of names where the checkpoint has none."""
    names: Literal["hf", "megatron", "torchtitan", "torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4", "transformers"] | None
    """The names that the state gives a known model family's weights, such as `transformers` for fused experts."""
    iteration: Literal["release"] | int | None
    """Which step of the run. By default, the one its tracker names."""
    reverse: bool | None
    """Run the rules backwards, last first."""
    allow: Sequence[Literal["architecture", "misfit", "optimizer-settings", "overflow", "unloadable", "untransposed", "vocabulary-cut"]] | None
    """Lossy results to accept. With `overflow`, a cast may turn a value that is too large into infinity."""
    rules: StrPath | Sequence[Mapping[str, Any]] | None
    """A YAML or JSON file of rules, or the rules themselves. They run in order, and optimizer state follows its weight."""
    memory: int | None
    """The most bytes of tensor data to hold at once. The default is 64 MiB."""
    threads: int | None
    """The most threads to use, the calling one included. The default is one for each core, up to 8."""
