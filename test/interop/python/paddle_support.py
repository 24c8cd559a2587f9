"""What the Paddle tests and the benchmark share: a gloo job on this machine, and tensors as expected.json has them."""

import hashlib
import multiprocessing
import os
import socket

import numpy as np
import paddle


def describe(tensor):
    data = np.array(tensor).tobytes()
    dtype = str(tensor.dtype).removeprefix("paddle.")
    return {"dtype": dtype, "shape": list(tensor.shape), "sha256": hashlib.sha256(data).hexdigest()}


def leaves(value, name=""):
    if isinstance(value, dict) and value:
        children = value.items()
    elif isinstance(value, (list, tuple)) and any(isinstance(item, (dict, paddle.Tensor)) for item in value):
        children = enumerate(value)
    else:
        return {name: value}
    return {k: v for key, child in children for k, v in leaves(child, f"{name}.{key}" if name else str(key)).items()}


def describe_state(state):
    flat = leaves(state)
    return {
        "tensors": {name: describe(value) for name, value in flat.items() if isinstance(value, paddle.Tensor)},
        "objects": {name: value for name, value in flat.items() if not isinstance(value, paddle.Tensor)},
    }


def shard(key, whole, *cuts, flat=None):
    """The box of `whole` that `cuts` (a start and a stop for each leading axis) select, or a flat range of that box."""
    cuts = [*cuts, *((0, length) for length in whole.shape[len(cuts) :])]
    box = np.array(whole)[tuple(slice(*cut) for cut in cuts)]
    data = box.reshape(-1)[slice(*flat)] if flat else box
    return paddle.distributed.ShardedWeight(
        key,
        paddle.to_tensor(data.copy()).view(whole.dtype) if "float8" in str(whole.dtype) else paddle.to_tensor(data),
        box.shape,
        tuple(whole.shape),
        tuple(start for start, _ in cuts),
        is_flattened=bool(flat),
        flattened_range=slice(*flat) if flat else None,
    )


def run_rank(work, rank, ports):
    endpoints = [f"127.0.0.1:{port}" for port in ports]
    os.environ.update(
        PADDLE_DISTRI_BACKEND="gloo",
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(len(ports)),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_MASTER=endpoints[0],
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(ports[0]),
        GLOO_SOCKET_IFNAME="lo",
    )
    paddle.distributed.init_parallel_env()
    work(rank)
    paddle.distributed.barrier()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_ranks(ranks, work):
    """Calls `work(rank)` on each rank of a new job."""
    ports = [free_port() for _ in range(ranks)]
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run_rank, args=(work, rank, ports)) for rank in range(ranks)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(120)
            if process.exitcode != 0:
                raise RuntimeError(f"a rank ended with {process.exitcode}")
    finally:
        for process in processes:
            process.kill()
