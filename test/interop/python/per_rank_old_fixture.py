"""Per-rank files of DTensors as an older torch pickles them. Run it with torch 2.4.

python per_rank_old_fixture.py CASE_DIR
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed._tensor import Replicate, Shard, distribute_tensor, init_device_mesh

RANKS = 4
LAYOUTS = {
    "rows": ((5, 3), [Replicate(), Shard(0)]),
    "twice": ((3, 4), [Shard(0), Shard(0)]),
    "grid": ((5, 7), [Shard(0), Shard(1)]),
}


def describe(tensor):
    digest = hashlib.sha256(tensor.detach().contiguous().numpy().tobytes()).hexdigest()
    return {"dtype": "float32", "shape": list(tensor.shape), "sha256": digest}


def worker(rank, store, folder):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    torch.manual_seed(0)
    model, tensors = torch.nn.Module(), {}
    for name, (shape, placements) in LAYOUTS.items():
        parameter = torch.nn.Parameter(distribute_tensor(torch.randn(shape), mesh, placements))
        parameter.grad = distribute_tensor(torch.randn(shape), mesh, placements)
        model.register_parameter(name, parameter)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    optimizer.step()
    for name, parameter in model.named_parameters():
        tensors[f"model.{name}"] = describe(parameter.full_tensor())
        for key in ("exp_avg", "exp_avg_sq"):
            tensors[f"optimizer.state.{name}.{key}"] = describe(optimizer.state[parameter][key].full_tensor())
    for part, owner in (("model", model), ("optim", optimizer)):
        torch.save(owner.state_dict(), folder / f"checkpoint/{part}_world_size_{RANKS}_rank_{rank}.pt")
    if rank == 0:
        expected = {
            "about": "DTensors of an older torch on a 2 by 2 mesh: replicated, cut twice on one axis, and cut on two.",
            "producer": f"torch {torch.__version__}, {RANKS} ranks",
            "path": "checkpoint",
            "tensors": tensors,
            "objects": {"optimizer.param_groups.0.lr": 0.001},
        }
        (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    dist.barrier()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "checkpoint").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(worker, (f"{scratch}/store", folder), RANKS, start_method="fork")
