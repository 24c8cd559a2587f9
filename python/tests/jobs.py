"""Runs a function on the ranks of a gloo group. They are forks, since importing torch takes longer than most tests."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Every optimizer imports it.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

LIMIT = 240


def on_ranks(count, main, may_die=False):
    """Each rank's result. That of a rank that was killed is None."""

    def run(rank):
        try:
            dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=2 * LIMIT), count, rank)
            (folder / str(rank)).write_bytes(pickle.dumps(main(rank)))
            if not may_die:
                dist.barrier()
        except BaseException:
            with (folder / "errors").open("a") as errors:
                errors.write(f"rank {rank}: {traceback.format_exc()}")
        os._exit(0)

    gc.freeze()  # or each fork's first collection would copy the whole heap
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(count)]
        for process in processes:
            process.start()
        try:
            wait_until(lambda: not any(process.is_alive() for process in processes))
        finally:
            for process in processes:
                process.kill()
        assert not (folder / "errors").exists(), (folder / "errors").read_text()
        results = [folder / str(rank) for rank in range(count)]
        assert may_die or all(result.exists() for result in results)
        return [pickle.loads(result.read_bytes()) if result.exists() else None for result in results]


def wait_until(condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def sidecar_of(checkpointer):
    return checkpointer._resources.sidecar.pid


def network(seed):
    """Its sizes divide unevenly, and one rank of 3 gets no row of the last weight."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 2))


def sharded(model, blocks=(), mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


def train(model, optimizers, first, count):
    """Every rank takes the same batch, so that the losses do not depend on the layout."""
    losses = []
    for step in range(first, first + count):
        loss = (model(torch.randn(4, 5, generator=torch.Generator().manual_seed(step))) - 1).square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        losses.append(loss.item())
    return losses


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(model):
    return {name: whole(tensor).tolist() for name, tensor in model.state_dict().items()}
