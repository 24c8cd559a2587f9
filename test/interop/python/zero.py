"""One small training run, under DeepSpeed or FSDP2, begun or resumed at any step."""

from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import fsdp_resume

# The shared-memory all-reduce is compiled on first use, and changes no result.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

VOCABULARY, WIDTH, HIDDEN, BATCH = 13, 10, 11, 6
SAVED_AT, COMPARED = 3, 3


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH))
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.roll(1, 1).flatten())


def _loss(model, tokens):
    return model(tokens)


def _batches(first, count):
    seeded = (torch.Generator().manual_seed(step) for step in range(first, first + count))
    return [torch.randint(VOCABULARY, (BATCH, 8), generator=generator) for generator in seeded]


def _groups(count):
    return fsdp_resume.decay_groups if count == 2 else lambda model: [{"params": list(model.parameters())}]


def _optimizer(model, groups):
    options = [{"weight_decay": 0.3}, {"weight_decay": 0.0, "lr": 0.02}]
    chosen = [group | own for group, own in zip(_groups(groups)(model), options, strict=False)]
    return torch.optim.AdamW(chosen, lr=0.03, betas=(0.8, 0.95))


def _engine(model, optimizer, stage, **config):
    zero = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    config |= {"train_batch_size": BATCH, "gradient_clipping": 0.0, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _train(engine, batches):
    losses = []
    for batch in batches:
        loss = engine(fsdp_resume.share(batch))
        engine.backward(loss)
        engine.step()
        losses.append(fsdp_resume.mean_over_ranks(loss))
    return losses


def begin_deepspeed(folder, stage, groups):
    """Trains, saves, and returns the losses with which the run goes on."""
    model = Net(seed=0)
    engine = _engine(model, _optimizer(model, groups), stage)
    _train(engine, _batches(0, SAVED_AT))
    engine.save_checkpoint(folder, client_state={"epoch": 7})
    return _train(engine, _batches(SAVED_AT, COMPARED))


def begin_fsdp(folder, layout, groups):
    """As `begin_deepspeed`. `layout` is "dcp", or "fsdp1" or "fsdp2" for a file from each rank."""
    model = Net(seed=0)
    if layout == "fsdp1":
        policy = ModuleWrapPolicy({nn.Sequential})
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
        FullyShardedDataParallel.set_state_dict_type(model, dist.fsdp.StateDictType.SHARDED_STATE_DICT)
    else:
        fsdp_resume.shard(model, model.blocks)
    optimizer = _optimizer(model, groups)
    fsdp_resume.train(model, optimizer, _batches(0, SAVED_AT), _loss)
    if layout == "dcp":
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    else:
        for part, owner in (("model", model), ("optim", optimizer)):
            name = f"{part}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
            torch.save(owner.state_dict(), Path(folder, name))
    return fsdp_resume.train(model, optimizer, _batches(SAVED_AT, COMPARED), _loss)


def resume_deepspeed(folder, stage, groups):
    """Starts from other weights and options than were saved."""
    model = Net(seed=1)
    optimizer = torch.optim.AdamW(_groups(groups)(model), lr=123.0)
    engine = _engine(model, optimizer, stage, checkpoint={"load_universal": True})
    _, client_state = engine.load_checkpoint(folder)
    step = engine.global_steps
    return {"losses": _train(engine, _batches(step, COMPARED)), "step": step, "epoch": client_state.get("epoch")}


def resume_fsdp(folder, groups, zero_moments=False):
    model = Net(seed=1)
    batches = _batches(SAVED_AT, COMPARED)
    return fsdp_resume.resume(folder, model, batches, _loss, model.blocks, _groups(groups), zero_moments)


def take_over(source, run):
    """As `resume_fsdp`, straight from DeepSpeed's files. Only the Python package's tests have it on their path."""
    from restitch_checkpoint import Checkpointer

    model = Net(seed=1)
    fsdp_resume.shard(model, model.blocks)
    optimizer = torch.optim.AdamW(fsdp_resume.decay_groups(model), lr=123.0)
    with Checkpointer(run) as checkpointer:
        step = checkpointer.load({"model": model, "optimizer": optimizer}, source=source).iteration
    return fsdp_resume.train(model, optimizer, _batches(step, COMPARED), _loss)
