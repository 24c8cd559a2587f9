"""Block-scaled float8 as people make it today: load the whole checkpoint, quantize it with torch, and save it."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from torch_convert import load_dcp


def _quantized(source):
    tensors = load_dcp(source, torch.bfloat16)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))
    return tensors | quantizer.convert({name: tensor for name, tensor in tensors.items() if "_proj" in name})


def quantize(source, output):
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    start = time.perf_counter()
    safetensors.torch.save_file(_quantized(source), output)
    return time.perf_counter() - start


def check(source, output):
    found, expected = safetensors.torch.load_file(Path(output, "model.safetensors")), _quantized(source)
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name
