"""The benchmark's Llama as a Hugging Face folder, and checks of its conversions to Megatron and back."""

import json
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from workloads import fingerprint, llama_shapes, values

LAYERS, GROUPS = 8, 4
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": LAYERS,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": GROUPS,
    "vocab_size": 32000,
    "rms_norm_eps": 1e-5,
}


def _as_megatron(weights):
    """Each tensor of Megatron's torch_dist form, in which layers are stacked."""

    def layer(index):
        def get(name):
            return weights[f"model.layers.{index}.{name}.weight"]

        groups = zip(*(get(f"self_attn.{part}_proj").chunk(GROUPS) for part in "qkv"), strict=True)
        return {
            "self_attention.linear_qkv.layer_norm_weight": [get("input_layernorm")],
            "self_attention.linear_qkv.weight": [part for group in groups for part in group],
            "self_attention.linear_proj.weight": [get("self_attn.o_proj")],
            "mlp.linear_fc1.layer_norm_weight": [get("post_attention_layernorm")],
            "mlp.linear_fc1.weight": [get("mlp.gate_proj"), get("mlp.up_proj")],
            "mlp.linear_fc2.weight": [get("mlp.down_proj")],
        }

    yield "embedding.word_embeddings.weight", weights["model.embed_tokens.weight"]
    yield "decoder.final_layernorm.weight", weights["model.norm.weight"]
    yield "output_layer.weight", weights["lm_head.weight"]
    layers = [layer(index) for index in range(LAYERS)]
    for name in layers[0]:
        yield f"decoder.layers.{name}", torch.stack([torch.cat(parts[name]) for parts in layers])


def make(folder):
    weights = {name: values(name, shape) for name, shape in llama_shapes().items()}
    Path(folder, "checkpoint").mkdir()
    safetensors.torch.save_file(weights, Path(folder, "checkpoint/model.safetensors"), {"format": "pt"})
    Path(folder, "checkpoint/config.json").write_text(json.dumps(CONFIG))
    forms = {"hf": weights.items(), "megatron": _as_megatron(weights)}
    expected = {form: {name: fingerprint(tensor) for name, tensor in tensors} for form, tensors in forms.items()}
    Path(folder, "expected.json").write_text(json.dumps(expected))


def check(folder, output, form):
    if form == "hf":
        tensors = safetensors.torch.load_file(Path(output, "model.safetensors"))
    else:
        entries = dcp.FileSystemReader(Path(output, "release")).read_metadata().state_dict_metadata
        stored = {name: entry for name, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}
        tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in stored.items()}
        dcp.load(tensors, checkpoint_id=Path(output, "release"), no_dist=True)
    found = {name: fingerprint(tensor) for name, tensor in tensors.items()}
    expected = json.loads(Path(folder, "expected.json").read_text())[form]
    wrong = sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name))
    if wrong:
        raise AssertionError(f"{len(wrong)} tensors are wrong, missing or extra, such as {wrong[:3]}")
