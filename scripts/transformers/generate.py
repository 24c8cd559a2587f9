"""Writes the table of transformers' architectures, by building each model on the meta device.

generate.py            rewrites src/models/transformers/table.generated.ts
generate.py TYPE...    prints the table of these model types alone, as JSON
"""

import contextlib
import copy
import gc
import hashlib
import json
import sys
import warnings
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from configs import UNSET, default_config
from conversions import Json, describe_conversion
from modules import Describer

HERE = Path(__file__).parent
TABLE = HERE.parent.parent / "src/models/transformers/table.generated.ts"
SOURCES = ["configs.py", "constructors.py", "conversions.py", "generate.py", "modules.py"]
DEPTHS = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "depth")
AUTO = {
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}


def patch_construction() -> None:
    """Has each module note the config that it was given, and spares the time of initializing values."""
    construct = nn.Module.__init__

    def noting_config(self: nn.Module, *args: object, **kwargs: object) -> None:
        construct(self, *args, **kwargs)
        frame = sys._getframe(1)
        while frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is self:
            if "config" in frame.f_locals:
                given = frame.f_locals["config"]
                vars(self)["built_with"] = given if isinstance(given, PreTrainedConfig) else PreTrainedConfig()
            frame = frame.f_back

    nn.Module.__init__ = noting_config
    PreTrainedModel.init_weights = lambda self: None
    for cls in (nn.Linear, nn.Embedding, nn.LayerNorm, nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase):
        cls.reset_parameters = lambda self: None


def classes_by_type() -> dict[str, list[str]]:
    """Language models first: where nothing else decides, a config that names no class is taken for one."""
    first = [
        "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
        "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
        "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    ]
    found: dict[str, dict[str, None]] = {}
    for mapping in first + [
        name for name in vars(modeling_auto) if name.startswith("MODEL_") and name.endswith("_NAMES")
    ]:
        for model_type, names in getattr(modeling_auto, mapping).items():
            found.setdefault(model_type, {}).update(dict.fromkeys([names] if isinstance(names, str) else names))
    return {model_type: list(names) for model_type, names in sorted(found.items())}


def edited(config: PreTrainedConfig, values: Json, only_unset: bool) -> PreTrainedConfig:
    config = copy.copy(config)
    for key, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            vars(config)[key] = edited(value, values, only_unset)
        elif key in values and (value is None if only_unset else isinstance(value, int)):
            vars(config)[key] = values[key]
    return config


def build(cls: type, config: PreTrainedConfig, is_first: bool) -> PreTrainedModel:
    """The first class of a type is built at full depth, to meet every kind of layer. The others only add heads."""
    if cls.config_class in [type(it) for it in vars(config).values()]:
        raise LookupError("it takes a part of this config")
    attempts = [config, edited(config, UNSET, True)]
    if not is_first:
        attempts.insert(0, edited(config, dict.fromkeys(DEPTHS, 1), False))
    with torch.device("meta"):
        for attempt in attempts[:-1]:
            with contextlib.suppress(Exception):
                return cls(edited(attempt, {}, False))
        return cls(attempts[-1])


def tying_of(config: PreTrainedConfig) -> Json:
    tying: Json = {"tiedByDefault": True} if getattr(config, "tie_word_embeddings", False) else {}
    text = getattr(config, "text_config", None)
    with contextlib.suppress(Exception):
        inner = [
            {"text_config": text.to_dict() | {"tie_word_embeddings": tied}} if text else {} for tied in (False, True)
        ]
        if type(config)(tie_word_embeddings=False, **inner[0]).tie_word_embeddings:
            tying["tiedRegardless"] = True
        elif text and type(config)(tie_word_embeddings=False, **inner[1]).tie_word_embeddings:
            tying["tiedByText"] = True
    return tying


def describe_type(model_type: str, names: list[str], describer: Describer) -> Json | None:
    classes: dict[str, str] = {}
    describer.models.clear()
    config = None
    for name in names:
        try:
            config = config or default_config(model_type)
            model = build(getattr(transformers, name), config, is_first=not classes)
            classes[name] = describer.module([model], model.config)
        except Exception as error:
            print(f"{name} is left out: {' '.join(repr(error).split())[:100]}", file=sys.stderr)
    auto = {kind: mapping[model_type] for kind, mapping in AUTO.items() if mapping.get(model_type) in list(classes)}
    return {"classes": classes, "auto": auto} | tying_of(config) if classes else None


def make_table(wanted: list[str]) -> Json:
    patch_construction()
    describer, types = Describer(), {}
    for model_type, names in classes_by_type().items():
        if (not wanted or model_type in wanted) and (described := describe_type(model_type, names, describer)):
            types[model_type] = described
            gc.freeze()
    describer.conversions["legacy"] = describer.intern(describe_conversion("legacy"), describer.distinct_conversions)
    return {
        "types": types,
        "conversionKeys": describer.conversions,
        "conversions": describer.distinct_conversions,
        "modules": describer.modules,
    }


def print_table(table: Json) -> str:
    """One entry to a line, so that a new version of transformers makes a readable diff."""

    def section(entries: Json) -> str:
        return ",\n".join(
            f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in sorted(entries.items())
        )

    return "{" + ",\n".join(f'"{name}":{{\n{section(entries)}}}' for name, entries in table.items()) + "}"


def main() -> None:
    warnings.filterwarnings("ignore")
    transformers.logging.set_verbosity(50)
    text = print_table(make_table(sys.argv[1:]))
    if sys.argv[1:]:
        print(text)
        return
    stamp = hashlib.sha256(
        "".join([*((HERE / name).read_text() for name in SOURCES), transformers.__version__, text]).encode()
    )
    TABLE.write_text(
        f"// Generated from transformers {transformers.__version__} by `npm run update:table`. Do not edit.\n"
        f"// Hash of the generator, that version and the table: {stamp.hexdigest()}\n"
        f"export const TABLE: string = String.raw`{text}`;\n"
    )


if __name__ == "__main__":
    main()
