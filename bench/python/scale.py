"""The index of a checkpoint too large to make, written with torch's own classes, beside sparse data files."""

import gc
import math
import pickle
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as records
from torch.distributed.checkpoint.filesystem import _StorageInfo

RANKS, EXPERTS, ZIP_OVERHEAD = 2048, 256, 1529


def moe_shapes(hidden=7168, layers=61, dense_layers=3, vocabulary=129280):
    """DeepSeek-V3's sizes. Yields each weight's name, its shape, and the ranks that share its rows."""
    everyone = range(RANKS)
    attention = {
        "q_a_proj": (1536, hidden),
        "q_a_layernorm": (1536,),
        "q_b_proj": (24576, 1536),
        "kv_a_proj_with_mqa": (576, hidden),
        "kv_a_layernorm": (512,),
        "kv_b_proj": (32768, 512),
        "o_proj": (hidden, 16384),
    }

    def mlp(prefix, width, ranks):
        for name, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
            yield f"{prefix}.{name}_proj", shape, ranks

    yield "model.embed_tokens", (vocabulary, hidden), everyone
    for index in range(layers):
        layer = f"model.layers.{index}"
        yield from ((f"{layer}.self_attn.{name}", shape, everyone) for name, shape in attention.items())
        yield from ((f"{layer}.{name}_layernorm", (hidden,), everyone) for name in ("input", "post_attention"))
        if index < dense_layers:
            yield from mlp(f"{layer}.mlp", 18432, everyone)
            continue
        yield f"{layer}.mlp.gate", (EXPERTS, hidden), everyone
        yield from mlp(f"{layer}.mlp.shared_experts", 2048, everyone)
        for expert in range(EXPERTS):
            yield from mlp(f"{layer}.mlp.experts.{expert}", 2048, everyone[expert::EXPERTS])
    yield "model.norm", (hidden,), everyone
    yield "lm_head", (vocabulary, hidden), everyone


def sparse_moe(folder):
    gc.disable()
    files, ends = [f"__{rank}_0.distcp" for rank in range(RANKS)], [0] * RANKS
    entries, places, paths = {}, {}, {}
    for module, (rows, *rest), ranks in moe_shapes():
        name, step, chunks = f"model.{module}.weight", math.ceil(rows / len(ranks)), []
        for index, (rank, start) in enumerate(zip(ranks, range(0, rows, step), strict=False)):
            offset, size = torch.Size([start, *(0 for _ in rest)]), torch.Size([min(step, rows - start), *rest])
            length = 2 * size.numel() + ZIP_OVERHEAD
            chunks.append(records.ChunkStorageMetadata(offset, size))
            places[records.MetadataIndex(name, offset, index)] = _StorageInfo(files[rank], ends[rank], length)
            ends[rank] += length
        properties = records.TensorProperties(torch.bfloat16)
        entries[name] = records.TensorStorageMetadata(properties, torch.Size([rows, *rest]), chunks)
        paths[name] = ("model", f"{module}.weight")
    checkpoint = Path(folder, "checkpoint")
    checkpoint.mkdir()
    (checkpoint / ".metadata").write_bytes(pickle.dumps(records.Metadata(entries, paths, places)))
    for file, end in zip(files, ends, strict=True):
        with (checkpoint / file).open("wb") as data:
            data.truncate(end)


def read_index(source, output):
    start = time.perf_counter()
    dcp.FileSystemReader(source).read_metadata()
    return time.perf_counter() - start
