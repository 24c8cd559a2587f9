"""Resumes, under FSDP2, from what the Checkpointer saved."""

import random
from collections import OrderedDict
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def _step_folder(run):
    return Path(run, f"iter_{int(Path(run, 'latest_checkpointed_iteration.txt').read_text()):07d}")


def _extra_state(run, rank, weights_only):
    return torch.load(_step_folder(run) / f"extra_state/extra_state_rank_{rank}.pt", weights_only=weights_only)


def resume_example(run, batches):
    """Loads the example's network and optimizer strictly, and reports the loss of each further step."""
    model = nn.Sequential(OrderedDict(hidden=nn.Linear(8, 33), tanh=nn.Tanh(), output=nn.Linear(33, 3)))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0, betas=(0.5, 0.5))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=_step_folder(run))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    losses = []
    for batch in batches:
        inputs, targets = (torch.tensor([sample[key] for sample in batch]) for key in ("input", "target"))
        loss = (model(inputs) - targets).square().sum(1).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, "extraState": _extra_state(run, dist.get_rank(), weights_only=True)}


def reprs(run, names):
    """Stored values as Python sees them."""
    state = dict.fromkeys(names)
    dcp.load(state, checkpoint_id=_step_folder(run), no_dist=True)
    extra = _extra_state(run, 0, weights_only=True)
    return {name: repr(value) for name, value in {**state, **extra}.items()}


def next_draws(run):
    """What rank 0's generators give after its extra state is restored, and its scheduler's state."""
    extra = _extra_state(run, 0, weights_only=False)
    random.setstate(extra["python_rng_state"])
    numpy.random.set_state(extra["numpy_rng_state"])
    torch.set_rng_state(extra["torch_rng_state"])
    return [random.random(), numpy.random.rand(), torch.rand(1).item(), repr(extra["lr_scheduler"])]
