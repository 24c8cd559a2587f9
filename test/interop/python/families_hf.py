"""Small random models under transformers: their logits, and training them under FSDP2."""

import json
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import fsdp_resume

# Imported here, so that each call's fork has them already.
for _family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Mixtral", "Qwen3Moe"):
    getattr(transformers, f"{_family}ForCausalLM")
_ = transformers.GPT2LMHeadModel, transformers.AutoModelForCausalLM

EAGER = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}


def _random_model(config, seed=0):
    """Large weights and unequal norms, so that any mistake shows in the logits."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(torch.randn_like(parameter) * 0.3 + ("norm" in name or "ln_" in name))
    return model


def _fresh_model(folder):
    return _random_model(transformers.AutoConfig.from_pretrained(folder), seed=1)


@torch.no_grad()
def _logits(model, tokens):
    return model.eval()(torch.tensor(tokens)).logits.flatten().tolist()


def make(folder, config):
    _random_model(transformers.AutoConfig.for_model(**config)).save_pretrained(folder)


def logits(folder, tokens):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not any(report.values()), report
    return _logits(model, tokens)


def release_logits(folder, tokens):
    """From a DCP, loaded strictly into the model as it is in memory."""
    model = _fresh_model(folder)
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder, no_dist=True)
    return _logits(model, tokens)


@torch.no_grad()
def make_reference_llama(folder, tokens, heads, groups, size, hidden, ffn, vocabulary):
    """One layer of Llama as Meta and torchtitan compute it, rotating neighbouring pairs as complex numbers."""
    torch.manual_seed(0)
    linears = {"attention.wq": (heads * size, hidden), "attention.wo": (hidden, heads * size)}
    linears |= {f"attention.w{part}": (groups * size, hidden) for part in "kv"}
    linears |= {"feed_forward.w1": (ffn, hidden), "feed_forward.w3": (ffn, hidden), "feed_forward.w2": (hidden, ffn)}
    shapes = {f"layers.0.{name}": shape for name, shape in linears.items()}
    shapes |= dict.fromkeys(("layers.0.attention_norm", "layers.0.ffn_norm", "norm"), (hidden,))
    shapes |= dict.fromkeys(("tok_embeddings", "output"), (vocabulary, hidden))
    weights = {f"{name}.weight": torch.randn(shape) * 0.3 + (len(shape) == 1) for name, shape in shapes.items()}
    dcp.save(weights, checkpoint_id=folder, no_dist=True)

    def linear(x, name):
        return x @ weights[f"layers.0.{name}.weight"].T

    def norm(x, name):
        return torch.rms_norm(x, (hidden,), weights[f"{name}.weight"], 1e-6)

    def rotate(x):
        angles = torch.outer(torch.arange(x.shape[2]).float(), 10000.0 ** -(torch.arange(0, size, 2) / size))
        pairs = torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    x = weights["tok_embeddings.weight"][torch.tensor(tokens)]
    normed = norm(x, "layers.0.attention_norm")
    q, k, v = (linear(normed, f"attention.w{part}").unflatten(-1, (-1, size)).transpose(1, 2) for part in "qkv")
    mixed = torch.nn.functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
    x = x + linear(mixed.transpose(1, 2).flatten(2), "attention.wo")
    normed = norm(x, "layers.0.ffn_norm")
    gated = torch.nn.functional.silu(linear(normed, "feed_forward.w1")) * linear(normed, "feed_forward.w3")
    x = x + linear(gated, "feed_forward.w2")
    return (norm(x, "norm") @ weights["output.weight"].T).flatten().tolist()


def _loss(model, rows):
    return torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def begin_fsdp(folder, config, before, after, embedding_rate=None):
    """Trains on `before`, saves with the config, and returns the losses with which the run goes on over `after`."""
    model = _random_model(transformers.AutoConfig.for_model(**config))
    fsdp_resume.shard(model, model.model.layers)
    decayed, plain = fsdp_resume.decay_groups(model)
    groups = [decayed | {"weight_decay": 0.3}, plain | {"weight_decay": 0.0}]
    if embedding_rate:
        embedding = model.get_input_embeddings().weight
        groups[0]["params"] = [it for it in groups[0]["params"] if it is not embedding]
        groups.append({"params": [embedding], "weight_decay": 0.3, "lr": embedding_rate})
    # None of these is what Megatron's test job would use by itself.
    optimizer = torch.optim.AdamW(groups, lr=0.02, betas=(0.8, 0.95), eps=1e-4)
    fsdp_resume.train(model, optimizer, torch.tensor(before), _loss)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    Path(folder, "config.json").write_text(json.dumps(config))
    return fsdp_resume.train(model, optimizer, torch.tensor(after), _loss)


def resume_fsdp(folder, batches, zero_moments=False):
    model = _fresh_model(folder)
    blocks = model.model.layers
    return fsdp_resume.resume(folder, model, torch.tensor(batches), _loss, blocks, zero_moments=zero_moments)
