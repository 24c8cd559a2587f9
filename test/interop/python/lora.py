"""Adapters that real peft makes, the logits that it computes with them, and transformers' own quantizing."""

from pathlib import Path
from types import SimpleNamespace

import peft
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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


def adapt_as(folder, config, base_class, trained_class, lora, tokens, keywords):
    """Saves a base of one class, and an adapter for it as loaded into another. Gives the adapted logits."""
    torch.manual_seed(0)
    base = getattr(transformers, base_class).from_config(transformers.AutoConfig.for_model(**config), **EAGER)
    base.save_pretrained(Path(folder, "base"))
    model = getattr(transformers, trained_class).from_pretrained(Path(folder, "base"), **keywords, **EAGER)
    model = peft.get_peft_model(model, peft.LoraConfig(**lora))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter) * 0.3)
    model.save_pretrained(Path(folder, "adapter"), save_embedding_layers=False)
    return _logits(model, tokens)


def stated_logits(folder, tokens):
    """As a server loads a model: by the class that its config names."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not any(report.values()), report
    return _logits(model, tokens)


def train_with_norm(folder, config, tokens):
    """Trains an adapter and the last norm, and saves one rank's files as verl does."""
    model = _random_model(transformers.AutoConfig.for_model(**config))
    model.save_pretrained(Path(folder, "base"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj"]))
    model.base_model.model.model.norm.weight.requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    model(torch.tensor(tokens), labels=torch.tensor(tokens)).loss.backward()
    optimizer.step()
    model.peft_config["default"].save_pretrained(Path(folder, "run"))
    torch.save(model.state_dict(), Path(folder, "run/model_world_size_1_rank_0.pt"))
    torch.save(optimizer.state_dict(), Path(folder, "run/optim_world_size_1_rank_0.pt"))
    return _logits(model, tokens)


def _tensors(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def _assert_same_bits(found, expected):
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].view(torch.uint8), tensor.contiguous().view(torch.uint8)), name


def make_wide_ranging(folder, config, dtype):
    """With a block of zeros, and values that are subnormal in float8."""
    model = _random_model(transformers.AutoConfig.for_model(**config))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.mul_(torch.rand_like(parameter) ** 6)[..., :8, :8] = 0
    model.to(getattr(torch, dtype)).save_pretrained(folder)


def check_quantized(source, output):
    """Quantizes the modules that transformers would expect in float8 under the output's config. Gives their count."""
    config = transformers.AutoConfig.from_pretrained(output)
    settings = transformers.FineGrainedFP8Config(**config.quantization_config)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config)
    transformers.integrations.replace_with_fp8_linear(model, settings.modules_to_not_convert, settings)
    modules = tuple(f"{name}." for name, it in model.named_modules() if type(it).__name__.startswith("FP8"))
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=settings))
    tensors = _tensors(source)
    chosen = {name: tensor for name, tensor in tensors.items() if name.startswith(modules)}
    _assert_same_bits(_tensors(output), tensors | quantizer.convert(chosen))
    return len(chosen)


def make_mxfp4(folder):
    torch.manual_seed(0)
    tensors = {
        "experts.down_proj_blocks": torch.randint(256, (3, 40, 2, 16), dtype=torch.uint8),
        "experts.down_proj_scales": torch.randint(100, 150, (3, 40, 2), dtype=torch.uint8),
    }
    safetensors.torch.save_file(tensors, Path(folder, "model.safetensors"))


def check_mxfp4(source, output):
    blocks, scales = (_tensors(source)[f"experts.down_proj_{part}"] for part in ("blocks", "scales"))
    _assert_same_bits(_tensors(output), {"experts.down_proj": convert_moe_packed_tensors(blocks, scales)})
