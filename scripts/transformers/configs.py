"""A config that each model type can be built from: its default, with what that leaves unset or gets wrong."""

import functools
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

UNSET = {
    "num_key_value_heads": 4,
    "head_dim": 64,
    "n_routed_experts": 8,
    "num_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
    "vocab_size": 1024,
    "vocabulary_map": {"<image>": 1},
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
COMPASS_ROPE = {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
MENDED: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config.num_attention_heads": 16},
    "cohere_compass": {"text_config.rope_parameters": COMPASS_ROPE},
    "cohere_compass_text": {"rope_parameters": COMPASS_ROPE},
    "dbrx": {"attn_config.rope_theta": 1e4},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense"] + ["sparse"] * 31},
    "idefics3": {"text_config.pad_token_id": 0},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "qwen3_omni_moe": {
        "talker_config.text_config.shared_expert_intermediate_size": 96,
        "talker_config.spatial_merge_size": 2,
    },
    "reformer": {"is_decoder": True},
    "smolvlm": {"text_config.pad_token_id": 0},
}
# Towers that a default config leaves out.
GIVEN: dict[str, dict[str, Any]] = {
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
    "diffusion_gemma": {"text_config": {}, "vision_config": {"model_type": "gemma4_vision"}},
}


def default_config(model_type: str) -> PreTrainedConfig:
    config = CONFIG_MAPPING[model_type](**GIVEN.get(model_type, {}))
    for path, value in MENDED.get(model_type, {}).items():
        *parents, name = path.split(".")
        vars(functools.reduce(getattr, parents, config))[name] = value
    return config
