"""Restates transformers' conversions: a renaming as a regular expression, and a change to tensors as rules."""

import re
from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import GroupWeightRename, PrefixChange, WeightConverter, WeightTransform

Json = dict[str, Any]


def renames(transform: WeightTransform) -> list[list[str]]:
    """Alternatives, of which the first that matches applies."""
    is_group = isinstance(transform, GroupWeightRename)
    targets = transform.target_patterns if is_group else transform.target_patterns[:1] * len(transform.source_patterns)
    return [
        [source.replace("*.", r".*\."), re.sub(r"\\(\d)", r"$\1", target)]
        for source, target in zip(transform.source_patterns, targets, strict=True)
    ]


def template(pattern: str) -> str:
    text = pattern.replace(r"\.", ".").strip("^$").replace("*", "{e}")
    if not re.fullmatch(r"([\w.]|\{e\})+", text):
        raise NotImplementedError(f"the pattern {pattern}")
    return f"*{text}{'' if pattern.endswith('$') else '*'}"


def rules(converter: WeightConverter) -> tuple[list[Json], list[Json]]:
    """Those that load, and those that save."""
    stored, held = converter._original_source_patterns, converter._original_target_patterns
    is_whole = any(pattern.endswith("$") for pattern in stored + held)
    stored, held = ([template(it + "$" * is_whole) for it in side] for side in (stored, held))
    first, last = converter.operations[0], converter.operations[-1]
    match [type(operation).__name__ for operation in converter.operations]:
        case ["MergeModulelist"]:
            return [{"stack": stored[0], "to": held[0], "axis": first.dim}], [
                {"unstack": held[0], "to": stored[0], "axis": first.dim}
            ]
        case ["MergeModulelist", "Concatenate"] if first.dim == 0 < last.dim:
            each = re.sub(r"(\*?)$", r"#{e}#\1", held[0], count=1)
            load = [{"concat": stored, "to": each, "axis": last.dim - 1}, {"stack": each, "to": held[0]}]
            return load, [{"unstack": held[0], "to": each}, {"split": each, "to": stored, "axis": last.dim - 1}]
        case ["Concatenate"] if len(stored) > 1:
            return [{"concat": stored, "to": held[0], "axis": first.dim}], [
                {"split": held[0], "to": stored, "axis": first.dim}
            ]
        case ["Chunk"] if len(held) > 1:
            return [{"split": stored[0], "to": held, "axis": first.dim}], [
                {"concat": held, "to": stored[0], "axis": first.dim}
            ]
        case ["Transpose"] if not first.check_dims and {first.dim0, first.dim1} == {0, 1}:
            return [{"transpose": stored[0], "to": held[0]}], [{"transpose": held[0], "to": stored[0]}]
        case names:
            raise NotImplementedError(" and ".join(names))


def describe_conversion(key: str) -> Json:
    load: Json = {"renames": [], "rules": []}
    save: Json = {"renames": [], "rules": []}
    conversion: Json = {"load": load, "save": save}
    for transform in get_checkpoint_conversion_mapping(key):
        if not isinstance(transform, WeightConverter):
            load["renames"].append(renames(transform))
            if not isinstance(transform, PrefixChange):
                save["renames"].insert(0, renames(transform.reverse_transform()))
            elif transform.prefix_to_remove == "vision_model":
                conversion["towerPrefix"] = "vision_model."
        elif getattr(transform.operations[0], "check_dims", False):
            conversion.setdefault("eitherWayRound", []).extend(transform.target_patterns)
        else:
            try:
                loading, saving = rules(transform)
            except NotImplementedError as error:
                conversion["unsupported"] = str(error)
                continue
            load["rules"] += loading
            save["rules"][:0] = saving
    return conversion
