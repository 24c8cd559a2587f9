"""Golden DeepSpeed ZeRO checkpoints on the CPU accelerator (gloo, loopback).

    python deepspeed_fixtures.py OUT_DIR [CASES.json]

Expected values come from the live engine. Each case is then compared with
DeepSpeed's own zero_to_fp32: the two agree on every `model.*` entry it returns.
"""

import argparse
import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")

import deepspeed
import torch
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

CASES = [
    {
        "name": "zero1_fp32_dp2",
        "stage": 1,
        "dtype": "fp32",
        "ranks": 2,
        "seed": 1,
        "about": "Stage 1 in float32: three parameter groups, a frozen matrix, a tied head and a buffer.",
    },
    {
        "name": "zero1_bf16_fp32_accum_dp2",
        "stage": 1,
        "dtype": "bf16",
        "ranks": 2,
        "seed": 2,
        "accumulate": "fp32",
        "about": "Stage 1 with float32 gradient accumulation, written by BF16_Optimizer: "
        "no zero_stage key, padded masters.",
    },
    {
        "name": "zero2_bf16_dp3",
        "stage": 2,
        "dtype": "bf16",
        "ranks": 3,
        "seed": 3,
        "universal": "universal_from_zero2",
        "about": "Stage 2 in bfloat16; one group is so small that two ranks hold only padding.",
    },
    {
        "name": "zero2_bf16_dp3_round_robin",
        "stage": 2,
        "dtype": "bf16",
        "ranks": 3,
        "seed": 6,
        "zero": {"round_robin_gradients": True},
        "about": "Stage 2 with round_robin_gradients: param_shapes gives the true order, "
        "param_slice_mappings does not.",
    },
    {
        "name": "zero3_fp32_dp3",
        "stage": 3,
        "dtype": "fp32",
        "ranks": 3,
        "seed": 4,
        "universal": "universal_from_zero3",
        "about": "Stage 3 in float32: every parameter padded on its own, one with fewer elements than ranks.",
    },
    {
        "name": "zero3_bf16_dp2_subgroups",
        "stage": 3,
        "dtype": "bf16",
        "ranks": 2,
        "seed": 5,
        "zero": {"sub_group_size": 60},
        "about": "Stage 3 in bfloat16 with more flat sub-groups than optimizer parameter groups.",
    },
]
STEPS = 2


class Net(nn.Module):
    def __init__(self, vocab=13, width=7, hidden=11, depth=2):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(1))
        self.register_buffer("shift", torch.randn(width))
        self.embed = nn.Embedding(vocab, width)
        self.frozen = nn.Linear(width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))
            for _ in range(depth)
        )
        self.head = nn.Linear(width, vocab, bias=False)
        self.head.weight = self.embed.weight
        for p in self.parameters():
            nn.init.normal_(p, std=0.4)
        self.frozen.weight.requires_grad_(False)

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens))
        x = x + self.shift.to(x.dtype)
        for block in self.blocks:
            x = x + block(x)
        logits = (self.head(x) * self.gain).float()
        return nn.functional.cross_entropy(logits, tokens.roll(1))


def build(case, **extra_config):
    # The shared-memory all-reduce is compiled on first use and has no effect on the files.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.manual_seed(case["seed"])
    net = Net(**case.get("net", {}))
    alone = net.gain if case.get("tiny_group", True) else None
    live = [p for p in net.parameters() if p.requires_grad and p is not alone]
    groups = [
        {"params": [p for p in live if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in live if p.ndim == 1], "weight_decay": 0.0},
    ]
    if alone is not None:
        groups.append({"params": [alone], "lr": 0.003})
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {
            "stage": case["stage"],
            "reduce_bucket_size": 4096,
            "allgather_bucket_size": 4096,
            **case.get("zero", {}),
        },
        **extra_config,
    }
    if case["dtype"] == "bf16":
        config["bf16"] = {"enabled": True}
    if "accumulate" in case:
        config["data_types"] = {"grad_accum_dtype": case["accumulate"]}
    return deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    for _ in range(steps):
        rng = torch.Generator().manual_seed(100 * engine.global_steps + engine.global_rank)
        engine.backward(engine(torch.randint(engine.module.embed.num_embeddings, (32,), generator=rng)))
        engine.step()


def gather(engine, p, key):
    """The float32 master (key None) or one Adam moment of parameter p. Collective."""
    zero = engine.optimizer
    if not hasattr(zero, "bit16_groups_flat"):
        return (safe_get_full_optimizer_state(p, key) if key else safe_get_full_fp32_param(p)).detach().clone()
    # In stages 1 and 2 the safe_get_* functions misplace data under round_robin_gradients.
    # The live parameter is a view of its flat group, which gives its true position.
    group = next(i for i, params in enumerate(zero.bit16_groups) if any(p is q for q in params))
    master = zero.single_partition_of_fp32_groups[group]
    mine = (zero.optimizer.state[master][key] if key else master).detach()
    parts = [torch.empty_like(mine) for _ in range(engine.world_size)]
    torch.distributed.all_gather(parts, mine)
    return torch.cat(parts).narrow(0, p.storage_offset(), p.numel()).reshape(p.shape)


def full_state(engine):
    """Every logical tensor, gathered from the engine's memory. Collective."""
    net = engine.module
    state = {f"model.{name}": buffer.float() for name, buffer in net.named_buffers()}
    for name, p in net.named_parameters():
        with deepspeed.zero.GatheredParameters([p]):
            state[f"model.{name}"] = weight = p.detach().clone()
        if p.requires_grad:
            state[f"model.{name}"] = master = gather(engine, p, None)
            assert torch.equal(master.to(weight.dtype), weight), name
            for key in ("exp_avg", "exp_avg_sq"):
                state[f"optimizer.state.{name}.{key}"] = gather(engine, p, key)
    state["model.head.weight"] = state["model.embed.weight"]
    return state


def describe(tensor):
    raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "sha256": hashlib.sha256(raw).hexdigest(),
    }


def write_expected(folder, about, case, state):
    expected = {
        "about": about,
        "producer": f"deepspeed {deepspeed.__version__}, torch {torch.__version__}, {case['ranks']} ranks",
        "path": "checkpoint",
        "tensors": {name: describe(t) for name, t in sorted(state.items())},
        "objects": {"global_steps": STEPS, "note": case["name"]},
    }
    with open(f"{folder}/expected.json", "w") as f:
        json.dump(expected, f, indent=1)
        f.write("\n")


def compare_with_zero_to_fp32(case, state):
    try:
        merged = get_fp32_state_dict_from_zero_checkpoint(f"{case['name']}/checkpoint")
    except ValueError as error:
        if "accumulate" not in case:
            raise
        print(f"RESULT {case['name']}: zero_to_fp32 refuses it: {error}")
        return
    ours = {name: describe(t) for name, t in state.items() if name.startswith("model.")}
    if case["stage"] == 1:
        del ours["model.frozen.weight"]  # stage 1 keeps it in `module` only, and zero_to_fp32 leaves it out
    assert ours == {f"model.{name}": describe(t) for name, t in merged.items()}, case["name"]
    print(f"RESULT {case['name']}: equals zero_to_fp32")


def convert_to_universal(case, state):
    tag = f"global_step{STEPS}"
    shutil.rmtree(case["universal"], ignore_errors=True)
    ds_to_universal.main(
        argparse.Namespace(
            input_folder=f"{case['name']}/checkpoint/{tag}",
            output_folder=f"{case['universal']}/checkpoint/{tag}_universal",
            num_extract_workers=1,
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=True,
        )
    )
    write_expected(case["universal"], f"Universal Checkpoint made by ds_to_universal from {case['name']}.", case, state)


def join_group(rank, ranks, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)


def worker(rank, ranks, store, cases):
    join_group(rank, ranks, store)
    for case in cases:
        if rank == 0:
            shutil.rmtree(case["name"], ignore_errors=True)
        engine = build(case)
        train(engine, STEPS)
        state = full_state(engine)
        engine.save_checkpoint(f"{case['name']}/checkpoint", client_state={"note": case["name"]})
        if rank == 0:
            os.remove(f"{case['name']}/checkpoint/zero_to_fp32.py")  # DeepSpeed's code, not checkpoint data
            write_expected(case["name"], case["about"], case, state)
            compare_with_zero_to_fp32(case, state)
            if "universal" in case:
                convert_to_universal(case, state)
        torch.distributed.barrier()
        engine.destroy()


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[2]).read_text()) if len(sys.argv) > 2 else CASES
    os.makedirs(sys.argv[1], exist_ok=True)
    os.chdir(sys.argv[1])
    for ranks in sorted({case["ranks"] for case in cases}):
        with tempfile.TemporaryDirectory() as scratch:
            batch = [case for case in cases if case["ranks"] == ranks]
            torch.multiprocessing.start_processes(
                worker, (ranks, f"{scratch}/store", batch), ranks, start_method="fork"
            )
