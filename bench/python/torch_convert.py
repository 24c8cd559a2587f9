"""A conversion as people write it today: load the whole checkpoint, then save it."""

import time

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor  # noqa: F401  (or dcp.load might import it while it is timed)


def load_dcp(source, dtype=None):
    entries = dcp.FileSystemReader(source).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size, dtype=dtype or entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(tensors, checkpoint_id=source, no_dist=True)
    return tensors


def to_safetensors(source, output, dtype):
    start = time.perf_counter()
    tensors = load_dcp(source, getattr(torch, dtype))
    safetensors.torch.save_file(tensors, output)
    return time.perf_counter() - start
