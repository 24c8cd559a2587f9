"""Python values in a form that JSON carries without losing a type, an order or a bit."""

import hashlib
import io

import numpy as np
import torch


def describe_tensor(tensor):
    """As in the fixtures' expected.json. For a DTensor this is a collective call, and only rank 0 gets the answer."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
        if torch.distributed.get_rank() != 0:
            return None
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    if tensor.numel():
        dense.view(tensor.shape).copy_(tensor.detach())
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "sha256": hashlib.sha256(dense.view(torch.uint8).numpy() if tensor.numel() else b"").hexdigest(),
    }


def describe_tensors(tensors):
    return {name: describe_tensor(tensor) for name, tensor in tensors.items()}


def _summary(value):
    if torch.is_tensor(value):
        return f"{describe_tensor(value)} requires_grad={value.requires_grad}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype.str} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, io.BytesIO):
        return repr(value.getvalue())
    if isinstance(value, set | frozenset):
        return repr(sorted(value))
    if isinstance(value, dict | list | tuple):
        return f"of {len(value)} {getattr(value, 'default_factory', '')}"
    return "" if type(value).__repr__ is object.__repr__ else repr(value)


def _children(value):
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    if not isinstance(value, type):
        attributes = getattr(value, "__dict__", {})
        yield from ((f".{name}", item) for name, item in attributes.items() if not name.startswith("__"))


def outline(value, path="state", ancestors=()):
    """A line for everything that can be reached from `value`, in order: its path, its exact type and its content."""
    if id(value) in ancestors:
        return [f"{path}: the value {len(ancestors) - ancestors.index(id(value))} levels up"]
    lines = [f"{path}: {type(value).__module__}.{type(value).__qualname__} {_summary(value)}".rstrip()]
    for step, child in _children(value):
        lines += outline(child, path + step, (*ancestors, id(value)))
    return lines
