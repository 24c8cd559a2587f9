"""Holds a cast against PyTorch's, on the values where rounding goes wrong."""

import safetensors.torch
import torch

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _with_neighbours(values):
    bits = values.view(BITS[values.itemsize])
    return torch.cat([bits - 1, bits, bits + 1]).view(values.dtype)


def _ties(values, dtype):
    """The midpoints between successive finite values, and the one beyond which a value becomes infinite."""
    steps = values[values.isfinite()].double().unique()
    steps = torch.cat([2 * steps[:1] - steps[1:2], steps, 2 * steps[-1:] - steps[-2:-1]])
    return ((steps[:-1] + steps[1:]) / 2).to(dtype)


def save_hard_values(path):
    """Every 16-bit value. In the wider types: those, every tie between them, their neighbours, and random bits."""
    torch.manual_seed(0)
    every = torch.arange(-(2**15), 2**15).to(torch.int16)
    narrow = {"float16": every.clone().view(torch.float16), "bfloat16": every.clone().view(torch.bfloat16)}
    tensors = dict(narrow)
    for name in ("float32", "float64"):
        dtype = getattr(torch, name)
        noise = torch.randint(256, (100_003 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
        parts = [part for values in narrow.values() for part in (values.to(dtype), _ties(values, dtype))]
        if dtype == torch.float64:
            parts.append(_ties(_with_neighbours(tensors["float32"][::7].clone()), dtype))
        tensors[name] = torch.cat([_with_neighbours(torch.cat(parts)), noise])
    tensors["int64"] = torch.arange(2**24, 2**24 + 5)
    safetensors.torch.save_file(tensors, path)


def _mistakes(source, ours, dtype):
    theirs = source.to(dtype) if source.is_floating_point() else source
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return [f"{ours.dtype} {ours.shape} instead of {theirs.dtype} {theirs.shape}"]
    bits = BITS[theirs.itemsize]
    # Any NaN will do for a NaN: PyTorch's own choice varies with the processor and the place in the tensor.
    wrong = (ours.view(bits) != theirs.view(bits)) & ~(ours.isnan() & theirs.isnan())
    return [
        f"{source[i].item()!r} became {ours[i].item()!r} instead of {theirs[i].item()!r}" for i in wrong.nonzero()[:5]
    ]


def mistakes(source, result, dtype):
    """The first few wrong elements of each tensor."""
    ours = safetensors.torch.load_file(result)
    tensors = safetensors.torch.load_file(source)
    return {name: _mistakes(tensor, ours[name], getattr(torch, dtype)) for name, tensor in tensors.items()}
