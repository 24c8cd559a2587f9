"""A ZeRO stage 3 checkpoint from real DeepSpeed, DeepSpeed's own converters, and checks of ours."""

import argparse
import json
import time
from pathlib import Path

import deepspeed
import safetensors.torch
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state, zero_to_fp32
from huggingface_hub import split_torch_state_dict_into_shards  # noqa: F401  (or it is imported while timed)
from torch import nn

from workloads import fingerprint, llama_shapes, values

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Tree(nn.Module):
    """Weights of the given names and shapes, with a loss that is cheap and reaches them all."""

    def __init__(self, shapes, prefix=""):
        super().__init__()
        for key in dict.fromkeys(name[len(prefix) :].split(".")[0] for name in shapes if name.startswith(prefix)):
            name = prefix + key
            setattr(self, key, nn.Parameter(values(name, shapes[name])) if name in shapes else Tree(shapes, name + "."))

    def forward(self):
        own = [parameter.square().sum() for parameter in self.parameters(recurse=False)]
        return sum(own + [child() for child in self.children()])


def make(folder):
    """167 million parameters, so 2.0 GB of masters and moments."""
    model = Tree(llama_shapes(hidden=1024, ffn=2816, layers=9))
    zero = {"stage": 3, "reduce_bucket_size": 10**7}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    engine.backward(engine())
    engine.step()
    engine.save_checkpoint(Path(folder, "checkpoint"))
    expected = {}
    for name, parameter in model.named_parameters():
        expected[f"{name}/fp32"] = fingerprint(safe_get_full_fp32_param(parameter).detach())
        for moment in ("exp_avg", "exp_avg_sq"):
            expected[f"{name}/{moment}"] = fingerprint(safe_get_full_optimizer_state(parameter, moment))
    if dist.get_rank() == 0:
        Path(folder, "expected.json").write_text(json.dumps(expected))


def to_fp32(source, output):
    start = time.perf_counter()
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(source, output, safe_serialization=True)
    return time.perf_counter() - start


def to_universal(source, output):
    """With the script's default numbers of workers."""
    arguments = argparse.Namespace(
        input_folder=f"{source}/global_step1",
        output_folder=f"{output}/global_step1_universal",
        num_extract_workers=4,
        num_merge_workers=2,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    start = time.perf_counter()
    ds_to_universal.main(arguments)
    return time.perf_counter() - start


def check(folder, output, format):
    expected = json.loads(Path(folder, "expected.json").read_text())
    if format == "hf":
        expected = {key: value for key, value in expected.items() if key.endswith("/fp32")}
        weights = safetensors.torch.load_file(Path(output, "model.safetensors"))
        found = {f"{name}/fp32": fingerprint(tensor) for name, tensor in weights.items()}
    else:
        zero = Path(output, Path(output, "latest_universal").read_text(), "zero")
        found = {key: fingerprint(torch.load(zero / f"{key}.pt")["param"]) for key in expected}
    if found != expected:
        raise AssertionError(
            f"wrong tensors: {[key for key in expected | found if found.get(key) != expected.get(key)]}"
        )
