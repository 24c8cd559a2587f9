"""A run of four W1s, and their average as a torch script takes it."""

import json
import time
from pathlib import Path

import safetensors.torch
import torch.distributed.checkpoint as dcp

from torch_convert import load_dcp
from workloads import fingerprint

STEPS = (1, 2, 3, 4)
SPIKED = "model.layers.5.mlp.up_proj.weight"


def make(folder, first):
    """Each step is the one before, a little larger. At the third, one weight doubles."""
    weights = load_dcp(first)
    for step in STEPS:
        for name, weight in weights.items():
            weight.mul_(2 if (step, name) == (3, SPIKED) else 1.001)
        writer = dcp.FileSystemWriter(Path(folder, "checkpoint", f"step_{step}"), sync_files=False)
        dcp.save(weights, storage_writer=writer, no_dist=True)
    del weights
    expected = {name: fingerprint(tensor) for name, tensor in _mean(Path(folder, "checkpoint")).items()}
    Path(folder, "expected.json").write_text(json.dumps({"float32": expected}))


def _mean(run):
    sums = load_dcp(Path(run, f"step_{STEPS[0]}"))
    for step in STEPS[1:]:
        for name, tensor in load_dcp(Path(run, f"step_{step}")).items():
            sums[name] += tensor
    return {name: total.div_(len(STEPS)) for name, total in sums.items()}


def average(source, output):
    start = time.perf_counter()
    safetensors.torch.save_file(_mean(source), output)
    return time.perf_counter() - start
