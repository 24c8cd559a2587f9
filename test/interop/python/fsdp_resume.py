"""Judges a DCP by training on from it under FSDP2, with torch's strict loader and AdamW."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def decay_groups(model):
    """Matrices, then vectors: the groups of most trainers."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [{"params": [p for p in trained if p.ndim > 1]}, {"params": [p for p in trained if p.ndim <= 1]}]


def share(batch):
    """This rank's rows of a global batch."""
    assert len(batch) % dist.get_world_size() == 0
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def mean_over_ranks(loss):
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def shard(model, blocks=()):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, optimizer, batches, loss_of):
    """A step on each global batch. Returns the loss before each step."""
    losses = []
    for batch in batches:
        loss = loss_of(model, share(batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(mean_over_ranks(loss))
    return losses


def resume(checkpoint, model, batches, loss_of, blocks=(), groups=decay_groups, zero_moments=False):
    """Loads `checkpoint` into a fresh `model`, and returns the loss of each of `batches` as it trains on them.

    `loss_of(model, rows)` is the mean loss of some rows of a batch. `groups(model)` must give the checkpoint's
    parameter groups in its order; their options come from the checkpoint. `zero_moments` is the control: with it, the
    losses after the first must differ.
    """
    model = shard(model, blocks)
    optimizer = torch.optim.AdamW(groups(model), lr=123.0)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=checkpoint)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    if zero_moments:
        for moments in optimizer.state.values():
            moments["exp_avg"].zero_()
            moments["exp_avg_sq"].zero_()
    return train(model, optimizer, batches, loss_of)
