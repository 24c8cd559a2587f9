"""Small random models of today's families under transformers, as they are published."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from families_hf import _random_model, begin_fsdp, logits, release_logits  # noqa: F401  (the tests call them)

# Imported here, so that each call's fork has them already.
_FAMILIES = "DeepseekV3 Glm4Moe Qwen2Moe Phi3 GptOss Qwen3Next Qwen3_5 Qwen3_5Moe NemotronH Gemma3 Olmoe"
for _family in _FAMILIES.split():
    getattr(transformers, f"{_family}ForCausalLM")


def mtp_layer(tensors, config):
    """transformers has no such layer. Published files have one that is shaped as the last."""
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    last, new = f"model.layers.{layers - 1}.", f"model.layers.{layers}."
    own = [f"{new}{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
    copies = {
        f"{new}embed_tokens.weight": "model.embed_tokens.weight",
        f"{new}shared_head.head.weight": "lm_head.weight",
    }
    if config["model_type"].startswith("qwen"):
        new, copies = "mtp.layers.0.", {}
        own = [f"mtp.{name}" for name in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
    shapes = {name.replace(last, new): tensor.shape for name, tensor in tensors.items() if name.startswith(last)}
    shapes |= {f"{name}.weight": (hidden,) for name in own} | {f"{own[0]}.weight": (hidden, 2 * hidden)}
    made = {name: torch.randn(shape) * 0.3 for name, shape in shapes.items()}
    return made | {name: tensors[original].clone() for name, original in copies.items()}


@torch.no_grad()
def make(folder, config, with_mtp=None):
    """Also writes to `with_mtp` the same model with a layer for multi-token prediction."""
    model = _random_model(transformers.AutoConfig.for_model(**config))
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.uniform_(0, 0.4)
        if name.endswith("gate_up_proj_bias"):  # so that some values reach the clamp
            tensor.mul_(10)
        tensor.copy_(tensor.bfloat16())  # so that adding 1 in float32 is exact
    model.save_pretrained(folder)
    if with_mtp:
        shutil.copytree(folder, with_mtp, dirs_exist_ok=True)
        tensors = load_file(f"{folder}/model.safetensors")
        save_file(tensors | mtp_layer(tensors, config), f"{with_mtp}/model.safetensors", metadata={"format": "pt"})
