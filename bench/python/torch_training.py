"""W1's state on each rank of a PyTorch job: the time to load it, and to save it."""

import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones

from workloads import llama_shapes


def _state():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shapes = llama_shapes().items()
    return {name: ones(shape, dtype=torch.float32, device_mesh=mesh, placements=[Shard(0)]) for name, shape in shapes}


def _timed(action):
    dist.barrier()
    start = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start


def load(source, output):
    state = _state()
    return _timed(lambda: dcp.load(state, checkpoint_id=source))


def save(source, output, sync):
    state = _state()
    dcp.load(state, checkpoint_id=source)
    return _timed(lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(output, sync_files=sync)))
