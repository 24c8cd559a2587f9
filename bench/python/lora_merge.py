"""A rank-16 adapter on every linear layer of the benchmark's Llama, and its merge by peft."""

import json
import os
import time
from pathlib import Path

import peft
import safetensors.torch
import torch
from transformers import LlamaForCausalLM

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


def _merged(source):
    model = LlamaForCausalLM.from_pretrained(source)
    return peft.PeftModel.from_pretrained(model, Path(source).with_name("adapter")).merge_and_unload()


def merge(source, output):
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    start = time.perf_counter()
    _merged(source).save_pretrained(output)
    return time.perf_counter() - start


def check(source, output):
    """peft rounds the product before it adds it, so the last bit of either may differ."""
    found = safetensors.torch.load_file(Path(output, "model.safetensors"))
    torch.testing.assert_close(found, dict(_merged(source).state_dict()), rtol=2**-6, atol=2**-4)
