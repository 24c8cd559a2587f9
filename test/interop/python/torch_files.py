"""What real PyTorch and the safetensors library find in a checkpoint."""

import collections
import enum
import sys
import tempfile
import types

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from describe import describe_tensors, outline


def _define_vanished_classes():
    """The classes in the unknown-class fixture, which Python cannot load without them."""
    name = "vanished_trainer"
    module = sys.modules[name] = types.ModuleType(name)
    for kind, base in {"Config": object, "Settings": dict, "Steps": list}.items():
        setattr(module, kind, type(kind, (base,), {"__module__": name}))
    module.Mode = enum.Enum("Mode", "train test", module=name)
    module.Point = collections.namedtuple("Point", "x y", module=name)


def _named_tensors(value, path=()):
    if torch.is_tensor(value):
        yield ".".join(map(str, path)), value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_tensors(item, (*path, key))


def torch_outline(path):
    _define_vanished_classes()
    return outline(torch.load(path, weights_only=False))


def dcp_outline(path):
    """The nested state that PyTorch rebuilds from the checkpoint alone."""
    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(path, file.name)
        return torch_outline(file.name)


def torch_tensors(path):
    return describe_tensors(dict(_named_tensors(torch.load(path, weights_only=True, mmap=True))))


def dcp_tensors(path):
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    for tensor in tensors.values():
        tensor.untyped_storage().fill_(0xA5)  # a gap in the chunks loads without an error
    dcp.load(tensors, checkpoint_id=path, no_dist=True)
    return describe_tensors(tensors)


def safetensors_tensors(path):
    return describe_tensors(safetensors.torch.load_file(path))
