"""Makes the benchmark's checkpoints with real PyTorch, and checks what was converted from them."""

import json
import zlib
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from torch_convert import load_dcp

LOADERS = {
    "safetensors": safetensors.torch.load_file,
    "torch": lambda path: torch.load(path, weights_only=True, mmap=True),
    "dcp": load_dcp,
}


def llama_shapes(hidden=2048, ffn=5632, kv=256, vocabulary=32000, layers=8):
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (ffn, hidden),
        "mlp.up_proj": (ffn, hidden),
        "mlp.down_proj": (hidden, ffn),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    return {
        "model.embed_tokens.weight": (vocabulary, hidden),
        **{f"model.layers.{i}.{name}.weight": shape for i in range(layers) for name, shape in layer.items()},
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
    }


def values(name, shape):
    """The same on every rank and in every run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def fingerprint(tensor):
    return [str(tensor.dtype), list(tensor.shape), zlib.crc32(tensor.contiguous().view(torch.uint8).numpy())]


def _save(state, folder, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(Path(folder, "checkpoint"), sync_files=False), **options)


def _save_sharded(shapes, axis, folder):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    state, expected = {}, {"float32": {}, "bfloat16": {}}
    for name, shape in shapes.items():
        whole, cut = values(name, shape), min(axis, len(shape) - 1)
        local = whole.chunk(ranks, cut)[rank].clone(memory_format=torch.contiguous_format)
        state[name] = DTensor.from_local(local, mesh, [Shard(cut)], shape=whole.shape, stride=whole.stride())
        if rank == 0:
            for dtype, fingerprints in expected.items():
                fingerprints[name] = fingerprint(whole.to(getattr(torch, dtype)))
    _save(state, folder)
    if rank == 0:
        Path(folder, "expected.json").write_text(json.dumps(expected))


def llama(folder, axis):
    _save_sharded(llama_shapes(), axis, folder)


def experts(folder):
    projections = ("gate_proj", "up_proj", "down_proj")
    names = (f"model.layers.{i}.mlp.experts.{e}.{p}.weight" for i in range(20) for e in range(64) for p in projections)
    _save_sharded(dict.fromkeys(names, (128, 128)), 0, folder)


def huge_tensor(folder):
    """5 GiB in one chunk. Counting is quicker than drawing random numbers, and no two elements are equal."""
    weight = torch.arange(5 * 2**28, dtype=torch.int32).view(torch.float32).view(-1, 2**14)
    _save({"weight": weight}, folder, no_dist=True)
    Path(folder, "expected.json").write_text(json.dumps({"float32": {"weight": fingerprint(weight)}}))


def check(folder, output, format, dtype):
    expected = json.loads(Path(folder, "expected.json").read_text())[dtype]
    found = {name: fingerprint(tensor) for name, tensor in LOADERS[format](output).items()}
    wrong = sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name))
    if wrong:
        raise AssertionError(f"{len(wrong)} tensors are wrong, missing or extra, such as {wrong[:3]}")
