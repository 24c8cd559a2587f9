"""A fine-tune that saved only what it trained, and what transformers makes of it once it is filled from its base."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers

TEXT = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {"model_type": "mixtral", "num_key_value_heads": 1, "num_local_experts": 3, "vocab_size": 23}
VISION = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 2}
IMAGE = 22
Llava = transformers.LlavaForConditionalGeneration


@torch.no_grad()
def _logits(model):
    pixels = torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    tokens = torch.tensor([[3, *[IMAGE] * 4, 1, 4, 5]])
    return model.eval()(input_ids=tokens, pixel_values=pixels).logits.flatten().tolist()


@torch.no_grad()
def train(folder):
    """The tower and the first layer stay frozen. `apart` is the language model under its own names."""
    torch.manual_seed(0)
    config = transformers.LlavaConfig(text_config=TEXT | EXPERTS, vision_config=TEXT | VISION, image_token_index=IMAGE)
    model = Llava(config)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    model.save_pretrained(Path(folder, "base"))
    before = _logits(model)
    trained = {
        name: tensor.add_(torch.randn_like(tensor) * 0.3)
        for name, tensor in model.state_dict().items()
        if "language_model.layers.1." in name or name == "lm_head.weight"
    }
    apart = {name.replace("language_model.", ""): tensor for name, tensor in trained.items()}
    for name, state in (("whole", trained), ("apart", apart)):
        dcp.save({"model": state}, checkpoint_id=Path(folder, name), no_dist=True)
    return {"before": before, "after": _logits(model)}


def logits(folder):
    model, report = Llava.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return _logits(model)
