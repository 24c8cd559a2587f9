"""One model under whichever transformers is on the path."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM


def logits_of(model, tokens):
    with torch.no_grad():
        return {
            "version": transformers.__version__,
            "logits": model.eval()(torch.tensor([tokens])).logits.flatten().tolist(),
        }


def train(folder, config, tokens):
    """Leaves what a training script does: the base's config, and a state dict."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), f"{folder}/weights.pt")
    return logits_of(model, tokens)


def serve(folder, tokens):
    return logits_of(AutoModelForCausalLM.from_pretrained(folder), tokens)
