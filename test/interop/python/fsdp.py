"""A transformers model under FSDP2: training, saving and resuming it, and loading what was exported from it."""

import os
from pathlib import Path

import huggingface_hub
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401  (slow, so before forking)

from describe import describe_tensors, outline

transformers.logging.disable_progress_bar()

SENTENCE = "A checkpoint is a set of named tensors."


def download(name):
    """File by file, since `snapshot_download` needs a listing that some mirrors do not serve."""
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    return os.path.commonpath([huggingface_hub.hf_hub_download(name, file) for file in files])


def _tokens(model):
    """The same batch on every rank, so that a step does not depend on their number."""
    return torch.randint(model.config.vocab_size, (1, 12), generator=torch.Generator().manual_seed(0))


def _logits(model):
    with torch.no_grad():
        return model(input_ids=_tokens(model), use_cache=False).logits


def _step(model, optimizer):
    tokens = _tokens(model)
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _loss(model):
    tokens = _tokens(model)
    return torch.nn.functional.cross_entropy(_logits(model)[0, :-1], tokens[0, 1:]).item()


def _sharded(pretrained, dtype):
    model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=dtype)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


def _state(model, optimizer, step):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def train(pretrained, checkpoint, logits_file):
    """Takes a step and saves. Reports the saved state, and the loss after one step more."""
    model = _sharded(pretrained, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, betas=(0.8, 0.95))
    _step(model, optimizer)
    state = _state(model, optimizer, step=1)
    dcp.save(state, storage_writer=dcp.FileSystemWriter(checkpoint, sync_files=False))
    report = {"state": outline(state), "weights": describe_tensors(state["model"])}
    logits = _logits(model)
    if dist.get_rank() == 0:
        torch.save(logits, logits_file)
    _step(model, optimizer)
    return {**report, "nextLoss": _loss(model)}


def resume(pretrained, checkpoint):
    """Starts with other weights, options and step than `train` saved, and reports as it does."""
    model = _sharded(pretrained, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    state = _state(model, optimizer, step=0)
    dcp.load(state, checkpoint_id=checkpoint)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    report = {"state": outline(_state(model, optimizer, state["step"]))}
    _step(model, optimizer)
    return {**report, "nextLoss": _loss(model)}


def chunks_as_saved(checkpoint, name):
    """The file and first row of each chunk of a tensor."""
    stored = dcp.FileSystemReader(checkpoint).read_metadata().storage_data
    return sorted([info.relative_path, index.offset[0]] for index, info in stored.items() if index.fqn == name)


def load_release(pretrained, run):
    """Loads strictly, as a trainer starts. Each name has a target of its own, so a tie cannot hide a wrong copy."""
    weights = _sharded(pretrained, "auto").state_dict()
    state = {"model": {name: torch.zeros_like(weight) for name, weight in weights.items()}}
    tracker = Path(run, "latest_checkpointed_iteration.txt").read_text().strip()
    dcp.load(state, checkpoint_id=Path(run, tracker), planner=dcp.DefaultLoadPlanner(allow_partial_load=False))
    return {"tracker": tracker, "loaded": describe_tensors(state["model"]), "wanted": describe_tensors(weights)}


def load_pretrained(folder, logits_file=None):
    """Loads a folder with transformers' defaults. Reports how far its logits are from those in `logits_file`."""
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    report = {
        "complaints": {kind: sorted(map(str, found)) for kind, found in info.items() if found},
        "weights": describe_tensors(model.state_dict()),
        **describe_tensors({"logits": _logits(model)}),
    }
    if logits_file:
        report["logitError"] = (_logits(model) - torch.load(logits_file)).abs().max().item()
    return report


def tokenize(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.encode(tokenizer.apply_chat_template([{"role": "user", "content": SENTENCE}], tokenize=False))
