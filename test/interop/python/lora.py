"""Adapters that real peft makes, and the logits that it computes with them."""

from pathlib import Path

import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers

from families_hf import EAGER, _logits, _random_model, logits  # noqa: F401  (the tests call `logits` here)


def adapt(folder, config, lora, tokens, vocabulary=None):
    """Saves a base, an adapter, and a training checkpoint of both. Gives the logits without the adapter and with it."""
    model = _random_model(transformers.AutoConfig.for_model(**config))
    model.save_pretrained(Path(folder, "base"))
    plain = _logits(model, tokens)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**lora))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(Path(folder, "adapter"), save_embedding_layers=bool(vocabulary))
    dcp.save({"model": model.state_dict()}, checkpoint_id=Path(folder, "run"), no_dist=True)
    model.peft_config["default"].save_pretrained(Path(folder, "run"))
    model.config.save_pretrained(Path(folder, "run"))
    return {"plain": plain, "adapted": _logits(model, tokens)}


def adapted_logits(base, adapter, tokens, vocabulary=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **EAGER)
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    return _logits(peft.PeftModel.from_pretrained(model, adapter), tokens)
