"""Holds restitch to transformers over every causal and image-text model type that can be built tiny.

Each is saved by dcp.save, as a trainer does, and by save_pretrained, which is the truth. Then

    export    the DCP, --to hf, has the truth's names and bytes, and its config loses nothing
    release   the truth, --to dcp --release, passes a strict dcp.load and gives the model's tensors
    copy      the truth, --to hf, is unchanged
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto

from configs import UNSET, default_config

Tensors = dict[str, torch.Tensor]
CLASSES = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) | dict(
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)
LIBRARY = Path(__file__).parent.parent.parent / "dist/index.js"
# One process converts everything. It answers each line of arguments with the reason for a refusal, or null.
CONVERTER = f"""
const {{ convert, RestitchError }} = await import({json.dumps(LIBRARY.resolve().as_uri())});
for await (const line of (await import("node:readline")).createInterface(process.stdin)) {{
  const refusal = (error) => {{ if (error instanceof RestitchError) return error.message; throw error; }};
  console.log(JSON.stringify(await convert(...JSON.parse(line)).then(() => null, refusal)));
}}
"""
DEPTH = 4
# Sizes by the ending of a field's name. They differ from each other, so that one taken for another shows.
SMALL = {
    ("vocab_size", "vocab_size_per_layer_input"): 53,
    ("moe_intermediate_size", "expert_ffn_hidden_size"): 10,
    (
        "intermediate_size",
        "intermediate_size_mlp",
        "ffn_dim",
        "d_ff",
        "dff",
        "n_inner",
        "ffn_hidden_size",
        "d_inner",
        "mlp_dim",
        "dim_ff",
    ): 24,
    (
        "hidden_size",
        "d_model",
        "n_embd",
        "embed_dim",
        "emb_dim",
        "embedding_size",
        "projection_dim",
        "hidden_dim",
        "embedding_dim",
        "output_dim",
    ): 32,
    ("rope_head_dim", "nope_head_dim", "rotary_dim"): 4,
    ("head_dim", "d_kv", "d_head", "kv_channels", "dim_head"): 8,
    ("key_value_heads", "kv_heads", "kv_n_heads"): 2,
    ("attention_heads", "n_head", "n_heads", "num_heads"): 4,
    ("lora_rank", "state_size", "d_state"): 6,
    ("experts_per_tok", "moe_k", "moe_topk", "top_k_experts"): 2,
    ("num_experts", "num_local_experts", "n_routed_experts"): 4,
    ("n_group", "n_groups", "topk_group", "first_k_dense_replace", "num_dense_layers", "token_id", "pad_index"): 1,
    ("position_embeddings", "n_positions", "max_seq_len"): 64,
    ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers", "depth"): DEPTH,
    ("num_kv_shared_layers",): 0,
}
# Where a model cannot be built with all its sizes shrunk, those with these endings keep their defaults.
SPARED = [(), ("head_dim",), ("heads",), ("layers", "layer", "depth")]
OWN: dict[str, dict[str, Any]] = {
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"mamba_n_heads": 8},
    "granitemoehybrid": {"mamba_n_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "reformer": {"axial_pos_embds_dim": [16, 16]},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0},
}


def shrunk(fields: dict[str, Any], spared: tuple[str, ...]) -> dict[str, Any]:
    depth = None if "layers" in spared else fields.get("num_hidden_layers", fields.get("num_layers"))
    small = {}
    for key, value in fields.items():
        size = next((size for endings, size in SMALL.items() if key.endswith(endings)), None)
        if value is None and (key != "head_dim" or key in spared):
            value = UNSET.get(key)
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            value = shrunk(value, spared)
        elif type(value) is int and value > 0 and size is not None and not key.endswith(spared):
            value = size
        elif isinstance(value, list) and len(value) == depth:
            value = value[: DEPTH - 1] + value[-1:]
        if key != "qk_head_dim":
            small[key] = value
    return small


def build(model_type: str) -> transformers.PreTrainedModel:
    cls, default = getattr(transformers, CLASSES[model_type]), default_config(model_type)

    def attempt(spared: tuple[str, ...]) -> transformers.PreTrainedModel:
        config = type(default).from_dict(shrunk(default.to_dict(), spared) | OWN.get(model_type, {}))
        with torch.device("meta"):
            model = cls(config)
        if model.num_parameters() > 2e7:
            raise ValueError(f"it still has {model.num_parameters()} parameters")
        return model

    for spared in SPARED[:-1]:
        with contextlib.suppress(Exception):
            model = attempt(spared)
            break
    else:
        model = attempt(SPARED[-1])
    model.to_empty(device="cpu").tie_weights()
    for tensor in model.state_dict().values():
        tensor.uniform_() if tensor.is_floating_point() else tensor.zero_()
    return model


def prepare(model_type: str, folder: Path) -> None:
    model = build(model_type)
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "dcp")
    torch.save(model.state_dict(), folder / "state.pt")
    model.save_pretrained(folder / "truth")
    if any("vision_model" in str(it) for it in get_model_conversion_mapping(model, add_legacy=False)):
        # As a model that was loaded from a published folder saves itself, with its tower under vision_model.
        model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
        model.save_pretrained(folder / "truth-loaded")


def weights_in(folder: Path) -> Tensors:
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def difference(found: Tensors, wanted: Tensors) -> str:
    changed = [
        name
        for name in wanted
        if name in found and not (found[name].dtype == wanted[name].dtype and torch.equal(found[name], wanted[name]))
    ]
    kinds = {
        "extra": sorted(found.keys() - wanted.keys()),
        "missing": sorted(wanted.keys() - found.keys()),
        "changed": changed,
    }
    return "; ".join(f"{len(names)} {kind}, such as {names[0]}" for kind, names in kinds.items() if names)


def covers(config: Any, given: Any) -> bool:
    if not isinstance(given, dict):
        return config == given
    return isinstance(config, dict) and all(
        key in config and covers(config[key], value) for key, value in given.items()
    )


class Refused(Exception):
    pass


def judge(folder: Path, out: Path, converter: subprocess.Popen[str]) -> str:
    """What is wrong, if anything."""

    def convert(source: str, name: str, **options: Any) -> Path:
        print(
            json.dumps([str(folder / source), str(out / name), options | {"sync": False, "threads": 1}]),
            file=converter.stdin,
            flush=True,
        )
        if refusal := json.loads(converter.stdout.readline()):
            raise Refused(f"{name}: {refusal}")
        return out / name

    truths = {path.name: weights_in(path) for path in sorted(folder.glob("truth*"))}
    state = torch.load(folder / "state.pt")
    if fault := difference(weights_in(convert("truth", "copy", to="hf")), truths["truth"]):
        return f"copy: {fault}"
    for name in truths:
        loaded = {key: torch.empty_like(value) for key, value in state.items()}
        release = convert(name, f"release-{name}", to="dcp", release=True) / "release"
        try:
            dcp.load({"model": loaded}, checkpoint_id=release)
        except BaseException as error:
            return f"release: {str(error).strip().splitlines()[-1]}"
        if fault := difference(loaded, state):
            return f"release: {fault}"
    export = convert("dcp", "export", to="hf", config=str(folder / "truth"))
    faults = [difference(weights_in(export), truth) for truth in truths.values()]
    if not covers(*(json.loads((it / "config.json").read_text()) for it in (export, folder / "truth"))):
        return "export: the config changed"
    return f"export: {faults[-1]}" if all(faults) else ""


def verdict_on(model_type: str, folder: Path, converter: subprocess.Popen[str]) -> tuple[str, str]:
    try:
        if not (folder / "truth/config.json").exists():
            prepare(model_type, folder)
    except Exception as error:
        shutil.rmtree(folder, ignore_errors=True)
        return "not built", repr(error)
    with tempfile.TemporaryDirectory() as out:
        try:
            fault = judge(folder, Path(out), converter)
        except Refused as refusal:
            return "refused", str(refusal)
    return ("wrong", fault) if fault else ("right", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(CLASSES))
    parser.add_argument("--keep", type=Path, help="keep the models in this folder, and take those that are there")
    options = parser.parse_args()
    warnings.filterwarnings("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    transformers.PreTrainedModel.init_weights = lambda self: None
    counts: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        command = ["node", "--input-type=module", "--eval", CONVERTER]
        converter = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        kept = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for model_type in options.types:
            verdict, detail = verdict_on(model_type, kept / model_type, converter)
            counts[verdict] += 1
            print(f"{model_type:28} {verdict:9} {' '.join(detail.split())[:400]}".rstrip(), flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(counts["wrong"] > 0 or counts["refused"] > 0.05 * (counts["right"] + counts["refused"]))


if __name__ == "__main__":
    sys.exit(main())
