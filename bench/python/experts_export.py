"""A mixture of experts as FSDP2 saves it under transformers 5, and the check of its export."""

from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from transformers.core_model_loading import revert_weight_conversion

from workloads import values

CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_experts": 64,
    "moe_intermediate_size": 512,
    "vocab_size": 32000,
}


def _model():
    with torch.device("meta"):
        return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**CONFIG))


def make(folder):
    model, rank, ranks = _model(), dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    state = {
        name: DTensor.from_local(values(name, tensor.shape).chunk(ranks)[rank].clone(), mesh, [Shard(0)])
        for name, tensor in model.state_dict().items()
    }
    dcp.save({"model": state}, storage_writer=dcp.FileSystemWriter(Path(folder, "checkpoint"), sync_files=False))
    if rank == 0:
        model.config.save_pretrained(Path(folder, "base"))


def check(output):
    """The output has the names and bytes that save_pretrained would write."""
    model = _model()
    found = safetensors.torch.load_file(Path(output, "model.safetensors"))
    for name, tensor in model.state_dict().items():
        for published, expected in revert_weight_conversion(model, {name: values(name, tensor.shape)}).items():
            assert torch.equal(found.pop(published), expected), published
    assert not found, sorted(found)[:3]
