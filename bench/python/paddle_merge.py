"""A sharded Paddle checkpoint, and Paddle's own merge of it."""

import json
import time
from pathlib import Path

import numpy as np
import paddle
from paddle.distributed.flex_checkpoint.dcp.load_state_dict import merge_sharded_state_dict
from safetensors.numpy import load_file

from paddle_support import describe, on_ranks, shard

RANKS = 4
TENSORS = 30
SHAPE = (2048, 4096)


def weight(index):
    return paddle.to_tensor(np.random.default_rng(index).random(SHAPE, "float32"))


def make(folder):
    """1.0 GB, cut as tensor parallelism does: by rows and by columns in turn."""

    def work(rank):
        rows, columns = ((rank * length // RANKS, (rank + 1) * length // RANKS) for length in SHAPE)
        state, expected = {}, {}
        for index in range(TENSORS):
            key, whole = f"layers.{index}.weight", weight(index)
            state[key] = shard(key, whole, rows) if index % 2 else shard(key, whole, (0, SHAPE[0]), columns)
            expected[key] = describe(whole) if rank == 0 else None
        paddle.distributed.save_state_dict(state, f"{folder}/checkpoint")
        if rank == 0:
            Path(folder, "expected.json").write_text(json.dumps(expected))

    on_ranks(RANKS, work)


def merge(source, output):
    start = time.perf_counter()
    merge_sharded_state_dict(source, output)
    return time.perf_counter() - start


def check(folder, output):
    found = {key: describe(paddle.to_tensor(array)) for key, array in load_file(output).items()}
    assert found == json.loads(Path(folder, "expected.json").read_text())
