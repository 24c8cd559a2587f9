"""A rank-16 adapter on the benchmark's Llama or on a mixture of experts, and its merge by peft."""

import json
import os
import time
from pathlib import Path

import peft
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM  # noqa: F401

from megatron_llama import CONFIG
from workloads import llama_shapes, values

RANK, ALPHA = 16, 32


def make(folder):
    """In bfloat16, as models are published, with the adapter in float32, as peft trains it."""
    shapes = llama_shapes()
    Path(folder, "checkpoint").mkdir()
    weights = {name: values(name, shape).bfloat16() for name, shape in shapes.items()}
    safetensors.torch.save_file(weights, Path(folder, "checkpoint/model.safetensors"), {"format": "pt"})
    Path(folder, "checkpoint/config.json").write_text(json.dumps(CONFIG | {"dtype": "bfloat16"}))

    modules = {name.removesuffix(".weight"): shape for name, shape in shapes.items() if "_proj" in name}
    factors = {}
    for module, (rows, columns) in modules.items():
        for side, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
            name = f"base_model.model.{module}.lora_{side}.weight"
            factors[name] = values(name, shape) * 0.3
    peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=list(modules)).save_pretrained(Path(folder, "adapter"))
    safetensors.torch.save_file(factors, Path(folder, "adapter/adapter_model.safetensors"))


def make_experts(folder, layers=6):
    """2 GB in bfloat16, with the adapter on attention and on the fused experts."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 32, "vocab_size": 8192}
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=layers, **sizes))
    model.load_state_dict(
        {name: values(name, it.shape).bfloat16() for name, it in model.state_dict().items()}, assign=True
    )
    model.save_pretrained(Path(folder, "checkpoint"))
    targets = {
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "target_parameters": ["gate_up_proj", "down_proj"],
    }
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, **targets))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = values(name, parameter.shape) * 0.3
    model.save_pretrained(Path(folder, "adapter"), save_embedding_layers=False)


def _merged(source):
    model = AutoModelForCausalLM.from_pretrained(source)
    return peft.PeftModel.from_pretrained(model, Path(source).with_name("adapter")).merge_and_unload()


def merge(source, output):
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    start = time.perf_counter()
    _merged(source).save_pretrained(output)
    return time.perf_counter() - start


def check(source, output):
    """peft rounds the product before it adds it, so the last bit of either may differ."""
    found = AutoModelForCausalLM.from_pretrained(output).state_dict()
    torch.testing.assert_close(found, _merged(source).state_dict(), rtol=2**-6, atol=2**-4)
