"""Small random vision-language models under transformers, and their inputs."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from modern_hf import mtp_layer

START, IMAGE, END = 97, 98, 99  # as in the tests' configs
PATCH = 3 * 2 * 2 * 2  # channels, frames, height and width


def batch(seed):
    """One sample: text around an image of 4 by 6 patches, which merge into 6 tokens."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(START - 1, (1, 16), generator=generator)
    tokens[0, 3:11] = torch.tensor([START, *[IMAGE] * 6, END])
    return {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == IMAGE).int(),
        "pixel_values": torch.randn(24, PATCH, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
    }


@torch.no_grad()
def make(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**config))
    for name, param in model.named_parameters():
        param.normal_(float("norm" in name and name.endswith("weight")), 0.3)
        param.copy_(param.bfloat16())  # so that adding 1 in float32 is exact
    model.save_pretrained(folder)

    file, text = f"{folder}/model.safetensors", config["text_config"]
    tensors = load_file(file)
    if config["model_type"] == "qwen3_vl_moe":  # as it is published, and as transformers 4 holds it
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    if text.get("mtp_num_hidden_layers"):
        language = {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}
        tensors |= mtp_layer(language, text | {"model_type": config["model_type"]})
    save_file(tensors, file, metadata={"format": "pt"})


def text_tokens():
    return batch(0)["input_ids"].tolist()


@torch.no_grad()
def logits(folder):
    """Bridge gives the mergers the tanh form of GELU, and transformers the exact one."""
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    for module in model.modules():
        if isinstance(module, torch.nn.GELU):
            module.approximate = "tanh"
    return model(**batch(0)).logits[0].tolist()
