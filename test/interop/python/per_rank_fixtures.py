"""Per-rank FSDP checkpoints in the folder layout that verl uses, written by real torch on CPU.

    python per_rank_fixtures.py OUT_DIR [CASES.json]

Every rank calls torch.save on its own sharded state dicts, so the files hold pickled DTensors and
no index. Needs torch, transformers and numpy; verl itself is not used.
"""

import contextlib
import hashlib
import json
import os
import random
import shutil
import socket
import sys
from pathlib import Path

os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

FSDP1 = fsdp.FullyShardedDataParallel
MOMENTS = ("exp_avg", "exp_avg_sq")

SMALL = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 7,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}
TIED = {**SMALL, "tie_word_embeddings": True}
COMMON = {"dtype": "float32", "steps": 2}

CASES = {
    "fsdp2-ws4-tied": {
        "about": "FSDP2 state dicts saved per rank: uneven and empty DTensor shards, tied embeddings, "
        "optimizer state keyed by parameter index.",
        "fsdp": 2,
        "mesh": {"fsdp": 4},
        "dtype": "float32",
        "seed": 11,
        "steps": 2,
        "model": {
            "vocab_size": 37,
            "hidden_size": 16,
            "intermediate_size": 9,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
        },
    },
    "fsdp1-ws3-flat-optimizer": {
        "about": "FSDP1 state dicts saved per rank: the model as DTensors, the optimizer as unnamed, "
        "padded slices of one flat parameter per wrapped unit.",
        "fsdp": 1,
        "mesh": {"fsdp": 3},
        "dtype": "float32",
        "seed": 12,
        "steps": 3,
        "model": {
            "vocab_size": 41,
            "hidden_size": 16,
            "intermediate_size": 23,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "tie_word_embeddings": False,
        },
    },
    "fsdp2-hsdp-groups": {
        "about": "FSDP2 on a mesh of 2 replicas by 2 shards, with matrices and vectors in two parameter groups.",
        "fsdp": 2,
        "mesh": {"ddp": 2, "fsdp": 2},
        "seed": 13,
        "model": SMALL,
        "groups": True,
        **COMMON,
    },
    "fsdp2-tp-frozen": {
        "about": "FSDP2 over tensor parallelism, which makes strided shards, with a frozen embedding.",
        "fsdp": 2,
        "mesh": {"fsdp": 2, "tp": 2},
        "seed": 14,
        "model": {**SMALL, "intermediate_size": 12},
        "frozen": "embed_tokens",
        **COMMON,
    },
    "fsdp1-hsdp-tied": {
        "about": "FSDP1 with hybrid sharding and tied embeddings: flat optimizer slices that repeat.",
        "fsdp": 1,
        "mesh": {"ddp": 2, "fsdp": 2},
        "seed": 15,
        "model": TIED,
        **COMMON,
    },
    "fsdp1-sharded-tensor": {
        "about": "FSDP1 with no device mesh, so ShardedTensors, and use_orig_params, so a slice for each parameter.",
        "fsdp": 1,
        "mesh": {"fsdp": 3},
        "seed": 16,
        "model": SMALL,
        "meshless": True,
        "original": True,
        **COMMON,
    },
}


def describe(tensor):
    """The expected.json entry of a tensor; gathers a DTensor, so every rank must call it."""
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    raw = tensor.detach().clone().reshape(-1).view(torch.uint8).numpy().tobytes()
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "sha256": hashlib.sha256(raw).hexdigest(),
    }


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=1) + "\n")


def build(case):
    torch.manual_seed(case["seed"])
    config = LlamaConfig(**case["model"], architectures=["LlamaForCausalLM"])
    model = LlamaForCausalLM(config).to(getattr(torch, case["dtype"]))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    if "frozen" in case:
        getattr(model.model, case["frozen"]).requires_grad_(False)
    mesh = init_device_mesh("cpu", tuple(case["mesh"].values()), mesh_dim_names=tuple(case["mesh"]))
    if case["fsdp"] == 1:
        policy = ModuleWrapPolicy({type(model.model.layers[0])})
        strategy = fsdp.ShardingStrategy.HYBRID_SHARD if "ddp" in case["mesh"] else None
        return config, FSDP1(
            model,
            auto_wrap_policy=policy,
            device_mesh=None if "meshless" in case else mesh,
            sharding_strategy=strategy,
            use_orig_params="original" in case,
            device_id=torch.device("cpu"),
        )
    if "tp" in case["mesh"]:
        for layer in model.model.layers:
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
            parallelize_module(layer.mlp, mesh["tp"], plan)
        mesh = mesh["fsdp"]
    for layer in model.model.layers:
        fsdp.fully_shard(layer, mesh=mesh)
    return config, fsdp.fully_shard(model, mesh=mesh)


def gather_slices(model, optimizer, shapes):
    """With use_orig_params on CPU, full_optim_state_dict gives exp_avg_sq in place of exp_avg."""
    mine = {name.replace("_fsdp_wrapped_module.", ""): optimizer.state.get(p) for name, p in model.named_parameters()}
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, mine)
    return {
        name: {key: torch.cat([rank[name][key] for rank in ranks if rank[name]]).view(shape) for key in MOMENTS}
        for name, shape in shapes.items()
    }


def ground_truth(case, model, optimizer):
    """Returns the logical tensors, and the optimizer moments under their parameters' names."""
    if case["fsdp"] == 1:
        with FSDP1.summon_full_params(model, writeback=False):
            tensors = {f"model.{name}": describe(p) for name, p in model.named_parameters()}
            shapes = {name: p.shape for name, p in model.named_parameters()}
        if "original" in case:
            state = gather_slices(model, optimizer, shapes)
        else:
            state = FSDP1.full_optim_state_dict(model, optimizer, rank0_only=False)["state"]
    else:
        tensors = {f"model.{name}": describe(t) for name, t in model.state_dict().items()}
        for index, entry in optimizer.state_dict()["state"].items():
            tensors.update({f"optim.state.{index}.{key}": describe(t) for key, t in entry.items()})
        state = {name: optimizer.state[p] for name, p in model.named_parameters() if p.requires_grad}
    return tensors, {f"{name}.{key}": describe(state[name][key]) for name in state for key in MOMENTS}


def run_rank(rank, world, port, case):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    config, model = build(case)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups if "groups" in case else model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(case["seed"] * 100 + rank // case["mesh"].get("tp", 1))
    for _ in range(case["steps"]):
        tokens = torch.randperm(config.vocab_size).unsqueeze(0)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    tensors, moments = ground_truth(case, model, optimizer)
    rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    sharded = contextlib.nullcontext()
    if case["fsdp"] == 1:
        sharded = FSDP1.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)
    with sharded:
        parts = {
            "model": model.state_dict(),
            "optim": optimizer.state_dict(),
            "extra_state": {"lr_scheduler": scheduler.state_dict(), "rng": rng},
        }
    for part, value in parts.items():
        torch.save(value, f"checkpoint/{part}_world_size_{world}_rank_{rank}.pt")

    if rank == 0:
        config.save_pretrained("checkpoint/huggingface")
        write_json("checkpoint/fsdp_config.json", {"FSDP_version": case["fsdp"], "world_size": world})
        stored = {
            "about": case["about"],
            "producer": f"torch {torch.__version__}, {world} ranks",
            "path": "checkpoint",
            "partial": True,  # The per-rank RNG states have no single logical value.
            "tensors": tensors,
            "objects": {
                "optim.param_groups.0.lr": optimizer.param_groups[0]["lr"],
                "extra_state.lr_scheduler.last_epoch": scheduler.last_epoch,
            },
        }
        write_json("expected.json", stored)
        write_json(
            "expected-logical.json",
            {
                **stored,
                "tensors": {name: value for name, value in tensors.items() if name.startswith("model.")}
                | {f"optimizer.state.{name}": value for name, value in moments.items()},
                "objects": {name.replace("optim.", "optimizer."): value for name, value in stored["objects"].items()},
            },
        )
    dist.barrier()
    dist.destroy_process_group()


def main():
    out = Path(sys.argv[1]).resolve()
    cases = json.loads(Path(sys.argv[2]).read_text()) if len(sys.argv) > 2 else CASES
    for name, case in cases.items():
        shutil.rmtree(out / name, ignore_errors=True)
        (out / name / "checkpoint").mkdir(parents=True)
        os.chdir(out / name)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        world = int(np.prod(list(case["mesh"].values())))
        mp.start_processes(run_rank, (world, port, case), nprocs=world, start_method="fork")


if __name__ == "__main__":
    main()
