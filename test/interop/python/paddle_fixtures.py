"""Makes test/fixtures/paddle with real Paddle: python paddle_fixtures.py FOLDER"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.distributed import save_state_dict

from paddle_support import describe_state, on_ranks, shard

RANKS = 4
DTYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool", "complex64"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]


def random(*shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).uniform(-2, 100, shape).astype("float32")
    return paddle.to_tensor(values > 50 if dtype == "bool" else values).astype(dtype)


def expect(folder, about, path, state):
    folder.mkdir(parents=True, exist_ok=True)
    header = {"about": about, "producer": f"paddlepaddle {paddle.__version__}", "path": path}
    (folder / "expected.json").write_text(json.dumps(header | describe_state(state), indent=1) + "\n")


def trained():
    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 6), paddle.nn.LayerNorm(6), paddle.nn.Linear(6, 2))
    schedule = paddle.optimizer.lr.StepDecay(0.1, step_size=2)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
    model(random(3, 4)).square().mean().backward()
    optimizer.step()
    return model.state_dict(), optimizer.state_dict()


def make_files(root):
    weights, optimizer = trained()
    every = {dtype: random(3, 5, dtype=dtype) for dtype in DTYPES}
    every |= {"scalar": paddle.to_tensor(1.5), "empty": paddle.zeros([0, 3]), "large": random(40, 40)}
    nested = {"model": weights, "opt": optimizer, "history": [random(2), {"loss": 0.5}], "epoch": 3}
    cases = {
        "file-protocol-2": ("A state dict whose bytes are stored as text.", "model.pdparams", every, 2),
        "file-protocol-4": ("A state dict with every dtype.", "model.pdparams", every, 4),
        "file-optimizer": ("AdamW's state, with its schedule.", "model.pdopt", optimizer, 4),
        "file-nested": ("Tensors as (name, array) pairs among objects.", "state.pdparams", nested, 4),
    }
    for name, (about, path, state, protocol) in cases.items():
        paddle.save(state, str(root / name / path), protocol=protocol)
        expect(root / name, about, path, state)

    folder = root / "file-protocol-5"
    expect(folder, "file-protocol-4, pickled again by Python with protocol 5.", "model.pdparams", every)
    arrays = pickle.loads((root / "file-protocol-4/model.pdparams").read_bytes())
    (folder / "model.pdparams").write_bytes(pickle.dumps(arrays, protocol=5))

    dense = {"w": random(3, 4), "b": random(4, dtype="bfloat16")}
    paddle.save([tensor.value().get_tensor() for tensor in dense.values()], str(root / "file-static/dense.pdtensor"))
    expect(root / "file-static", "Static-graph tensors, spelt with eval.", "dense.pdtensor", list(dense.values()))


def splits(rank, seed=0):
    """Whole tensors, and this rank's parts of them."""
    row, column = divmod(rank, 2)
    cuts = {
        "rows": (random(8, 6, seed=seed), [(2 * rank, 2 * rank + 2)]),
        "columns": (random(5, 8, dtype="bfloat16", seed=seed), [(0, 5), (2 * rank, 2 * rank + 2)]),
        "grid": (random(24, 48, seed=seed), [(12 * row, 12 * row + 12), (24 * column, 24 * column + 24)]),
        "uneven": (random(10, dtype="int64", seed=seed), [(3 * rank, min(3 * rank + 3, 10))]),
        "pairs": (random(4, 3, dtype="float16", seed=seed), [(2 * row, 2 * row + 2)]),
    }
    shared = {"replicated": random(7, seed=seed), "scalar": paddle.to_tensor(2.5 + seed)}
    wholes = {key: whole for key, (whole, _) in cuts.items()}
    return wholes | shared, {key: shard(key, whole, *box) for key, (whole, box) in cuts.items()} | shared


def flattened(rank):
    row, half = divmod(rank, 2)
    names = ["linear.weight", "linear.weight.w_0", "linear.weight.moment1_0", "linear.weight.moment2_0"]
    wholes = {name: random(5, 6, seed=seed) for seed, name in enumerate(names)}
    box = [(0, 5), (3 * row, 3 * row + 3)]
    parts = {name: shard(name, wholes[name], *box, flat=[(0, 7), (7, 15)][half]) for name in names[1:]}
    parts["linear.weight"] = shard("linear.weight", wholes["linear.weight"], *box)
    wholes["cube"] = random(3, 4, 5)
    parts["cube"] = shard("cube", wholes["cube"], flat=[(0, 7), (7, 7), (7, 43), (43, 60)][rank])
    wholes["linear.weight.beta1_pow_acc_0"] = parts["linear.weight.beta1_pow_acc_0"] = random(1)
    return wholes, parts


def nested(rank):
    wholes = {dtype: random(6, 2, dtype=dtype) for dtype in DTYPES + FLOAT8}
    parts = {key: shard(key, whole, (2 * rank, 2 * rank + 2)) for key, whole in wholes.items()} if rank < 3 else {}
    return {"model": {"all.dtypes": wholes}}, {"model": {"all.dtypes": parts}}


def auto_parallel(rank):
    dist = paddle.distributed
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"])
    wholes = {"grid": random(4, 6), "rows": random(6, 3)}
    placements = {"grid": [dist.Shard(0), dist.Shard(1)], "rows": [dist.Replicate(), dist.Shard(0)]}
    row, column = divmod(rank, 2)
    local = {
        "grid": wholes["grid"][2 * row : 2 * row + 2, 3 * column : 3 * column + 3].clone(),
        "rows": wholes["rows"][3 * column : 3 * column + 3].clone(),
    }
    return wholes, {key: dist.auto_parallel.api.dtensor_from_local(local[key], mesh, placements[key]) for key in local}


def make_folders(root, rank):
    def save(name, about, states, **options):
        save_state_dict(states[1], str(root / name / "checkpoint"), **options)
        paddle.distributed.barrier()
        if rank == 0:
            expect(root / name, about, "checkpoint", states[0])

    save("splits", "Rows, columns, a grid, an uneven split, replicas and a scalar.", splits(rank))
    save("replicas", "save_replicas=True.", splits(rank), save_replicas=True)
    save("safetensors", "safetensors=True.", splits(rank), safetensors=True)
    save("several-ids", "", splits(rank, seed=1), unique_id=1)
    save("several-ids", "Ids 1 and 11; the higher counts.", splits(rank, seed=11), unique_id=11)
    save("flattened", "Flat ranges that end in mid-row, one of them empty.", flattened(rank))
    save("nested", "Nested keys, every dtype, and a rank with nothing to write.", nested(rank))
    save("auto-parallel", "Distributed tensors on a 2 by 2 mesh.", auto_parallel(rank))


def make(folder):
    root = Path(folder)
    on_ranks(RANKS, lambda rank: make_folders(root, rank))
    make_files(root)
    for lock in root.rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    make(sys.argv[1])
