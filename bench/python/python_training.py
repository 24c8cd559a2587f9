"""The Python Checkpointer beside torch's DCP, on each rank of a job. Each call times a second go, with checksums on."""

import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from restitch_checkpoint import Checkpointer

SHAPES = {"large": [(4096, 4096)] * 8, "small": [(16, 16)] * 2000}


def _state(size, filled=True):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    generator = torch.Generator().manual_seed(dist.get_rank())
    tensors = {}
    for index, (rows, columns) in enumerate(SHAPES[size]):
        local = torch.rand(columns, generator=generator).repeat(rows // mesh.size(), 1).mul_(filled)
        tensors[f"w{index}"] = DTensor.from_local(local, mesh, [Shard(0)])
    return {"model": tensors}


def _assert_filled(state, size):
    for name, wanted in _state(size)["model"].items():
        assert torch.equal(state["model"][name].to_local(), wanted.to_local()), name


def _timed(action, output=None):
    """The first go warms caches and buffers. A future that `action` returns is awaited outside the time."""
    for _ in range(2):
        if output and dist.get_rank() == 0:
            shutil.rmtree(output, ignore_errors=True)
        dist.barrier()
        start = time.perf_counter()
        pending = action()
        dist.barrier()
        seconds = time.perf_counter() - start
        if hasattr(pending, "result"):
            pending.result()
        dist.barrier()
    return seconds


def _peak_bytes(checkpointer):
    """The sidecar does not map the staging buffer, so this is what it takes beside it."""
    status = Path(f"/proc/{checkpointer._resources.sidecar.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def make(folder, size):
    dcp.save(_state(size), checkpoint_id=f"{folder}/checkpoint")


def check_saved(output, size):
    state = _state(size, filled=False)
    dcp.load(state, checkpoint_id=f"{output}/iter_0000001")
    _assert_filled(state, size)


def ours(source, output, size, action):
    state = _state(size, filled=action != "load")
    with Checkpointer(output, sync=False) as checkpointer:
        if action == "load":
            seconds = _timed(lambda: checkpointer.load(state, source=source))
            _assert_filled(state, size)
        else:
            seconds = _timed(lambda: getattr(checkpointer, action)(state, iteration=1), output)
        return {"seconds": seconds, "peakBytes": _peak_bytes(checkpointer)}


def load(source, output, size):
    state = _state(size, filled=False)
    return _timed(lambda: dcp.load(state, checkpoint_id=source))


def save(source, output, size):
    state = _state(size)
    return _timed(lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(output, sync_files=False)), output)


def async_save(source, output, size):
    state, group = _state(size), dist.new_group(backend="gloo")
    return _timed(lambda: dcp.async_save(state, checkpoint_id=output, process_group=group), output)


def bare_copy(source, output, size):
    tensors = [tensor.to_local() for tensor in _state(size)["model"].values()]
    copies = [torch.empty_like(tensor) for tensor in tensors]
    return _timed(lambda: [copy.copy_(tensor) for copy, tensor in zip(copies, tensors, strict=True)])
