"""Describes the modules of a built model. src/models/transformers/table.ts says what each field means."""

import ast
import base64
import hashlib
import json
import operator
import re
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from constructors import Assignment, Size, argument, branches, classes_of, read_constructor, size_of
from conversions import Json, describe_conversion

ARITHMETIC = {"*": operator.mul, "+": operator.add, "-": operator.sub, "//": operator.floordiv}
Config = PreTrainedConfig | None


def settle(size: Size, config: Config) -> tuple[Any, Any]:
    """A size under the names that config.json has, and its value in this config."""
    if size is None or isinstance(size, int):
        return size, size
    if isinstance(size, str):
        *parents, name = size.split(".")
        for parent in parents:
            config = vars(config).get(parent) if config else None
        if not isinstance(config, PreTrainedConfig):
            return None, None
        stored = config.attribute_map.get(name, name)
        spellings = [stored, *(alias for alias, target in config.attribute_map.items() if target == stored)]
        value = vars(config).get(stored)
        return (
            ("|".join(".".join([*parents, it]) for it in spellings), value) if isinstance(value, int) else (None, None)
        )
    sign, (left, first), (right, second) = size[0], settle(size[1], config), settle(size[2], config)
    if sign == "or":
        return (left, first) if left or right is None else (["or", size[1], right], second)
    if left is None or right is None or (sign == "//" and second == 0):
        return None, None
    return [sign, left, right], ARITHMETIC[sign](first, second)


def shape_of(sizes: list[Size], tensors: list[torch.Tensor], config: Config) -> Json:
    """Keeps the sizes that give what was built."""
    if any(tensor.ndim != len(sizes) for tensor in tensors):
        return {}
    settled = [settle(size, config) for size in sizes]
    shape = [
        size if all(it.shape[axis] == value for it in tensors) else None for axis, (size, value) in enumerate(settled)
    ]
    return {"shape": shape} if any(shape) else {}


def flag_of(size: Size, config: Config) -> str | None:
    name, value = settle(size, config) if isinstance(size, str) else (None, None)
    return name if isinstance(value, bool) else None


def path_to(inner: Config, outer: Config) -> str:
    """Where one config lies in another, or "" if it does not."""
    for key, value in vars(outer).items() if outer else ():
        if value is inner:
            return key
        if isinstance(value, PreTrainedConfig) and (rest := path_to(inner, value)):
            return f"{key}.{rest}"
    return ""


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    held = module._parameters | module._buffers
    return {name: it for name, it in held.items() if it is not None and name not in module._non_persistent_buffers_set}


class Describer:
    def __init__(self) -> None:
        self.modules: dict[str, Json] = {}
        self.conversions: dict[str, str] = {}
        self.distinct_conversions: dict[str, Json] = {}
        self.models: dict[tuple[type, str], str | None] = {}

    @staticmethod
    def intern(value: Json, table: dict[str, Json]) -> str:
        """Keys are hashes of content, so models share what is equal, and one can be made again without the others."""
        key = base64.urlsafe_b64encode(hashlib.sha256(json.dumps(value).encode()).digest())[:6].decode()
        assert table.setdefault(key, value) == value, "two entries have one hash"
        return key

    def module(self, instances: list[nn.Module], config: Config, call: Assignment | None = None) -> str | None:
        """`instances` are of one class, and made by one line of code. None if they cannot hold weights."""
        first = instances[0]
        if isinstance(first, PreTrainedModel):
            key = type(first), first.config.model_type
            if key not in self.models:
                self.models[key] = self.intern(
                    self.members(instances, config, None) | self.model_facts(first), self.modules
                )
            return self.models[key]
        if isinstance(first, nn.ModuleList):
            described = self.layers(instances, config, call)
        elif type(first).__module__.startswith("torch.") and not first._modules:
            described = self.torch_module(instances, config, call)
        else:
            described = self.members(instances, config, call)
        return self.intern(described, self.modules) if described["members"] or described.get("open") else None

    def model_facts(self, model: PreTrainedModel) -> Json:
        keys = [
            it
            for it in (type(model).__name__, model.config.model_type)
            if it and get_checkpoint_conversion_mapping(it) is not None
        ]
        if keys and keys[0] not in self.conversions:
            self.conversions[keys[0]] = self.intern(describe_conversion(keys[0]), self.distinct_conversions)
        pairs = (model._tied_weights_keys or {}).items()
        ties = dict([name.replace(r"\.", ".").strip("^$") for name in pair] for pair in pairs)
        is_plain = all(
            re.fullmatch(r"[\w.]+", name) and not re.search(r"layers?\.\d", name) for name in [*ties, *ties.values()]
        )
        facts = {
            "type": model.config.model_type,
            "prefix": model.base_model_prefix,
            "conversion": keys and keys[0],
            "ties": is_plain and ties,
            "tiedPatterns": not is_plain
            and sorted({re.sub(r"(?<=\.)\d+\b", r"\\d+", it) for it in model._tied_weights_keys}),
            "float32": sorted(model._keep_in_fp32_modules_strict or ()),
            "notFloat16": sorted(model._keep_in_fp32_modules or ()),
            "mayLack": sorted(model._keys_to_ignore_on_load_missing or ()),
            "ignores": sorted(model._keys_to_ignore_on_load_unexpected or ()),
        }
        return {key: value for key, value in facts.items() if value}

    def torch_module(self, instances: list[nn.Module], config: Config, call: Assignment | None) -> Json:
        first = instances[0]
        members: dict[str, Json] = {name: {"optional": True} for it in instances for name in tensors_of(it)}
        if isinstance(first, nn.Linear | nn.LayerNorm | nn.modules.conv._ConvNd):
            members["bias"] = {"optional": True}
        if "weight" not in members:
            if isinstance(first, nn.LayerNorm | nn.RMSNorm):
                members["weight"] = {"optional": True}
            return {"members": members}

        def given(position: int, name: str) -> Size:
            return call and size_of(argument(call.value, position, name), call.sizes)

        sizes = []
        if isinstance(first, nn.Linear):
            sizes = [given(1, "out_features"), given(0, "in_features")]
            bias = given(2, "bias") if call is None or argument(call.value, 2, "bias") else True
            # A constructor may give a bias to a layer that it made without one.
            if bias is False and all(it.bias is None for it in instances):
                del members["bias"]
            elif bias is True or flag_of(bias, config):
                members["bias"] = {} if bias is True else {"when": flag_of(bias, config)}
        elif isinstance(first, nn.Embedding):
            sizes = [given(0, "num_embeddings"), given(1, "embedding_dim")]
        elif isinstance(first, nn.LayerNorm | nn.RMSNorm):
            sizes = [given(0, "normalized_shape")]
        if call is None or "affine" not in ast.unparse(call.value):
            members["weight"] = shape_of(sizes, [it.weight for it in instances if it.weight is not None], config)
        return {"members": members}

    def layers(self, lists: list[nn.Module], config: Config, call: Assignment | None) -> Json:
        items = [item for each in lists for item in each if item is not None]
        match call and call.value.args:
            case [
                ast.ListComp(elt=item, generators=[ast.comprehension(iter=source, ifs=[])])
                | ast.GeneratorExp(elt=item, generators=[ast.comprehension(iter=source, ifs=[])])
            ]:
                made = [Assignment(item, call.sizes, call.scope, True)]
            case _:
                made, source = [], None
        member = self.submodules(items, config, made) if items else {"optional": True}
        if member is None:
            return {"members": {}}
        described: Json = {"members": {"#": member}}
        match source:
            case ast.Call(func=ast.Name(id="range"), args=[length]):
                size, value = settle(size_of(length, call.sizes), config)
                if all(len(each) == value for each in lists) and all(
                    next(it.parameters(), None) is not None for it in items
                ):
                    described["count"] = size
        return described

    def submodules(self, children: list[nn.Module], config: Config, made: list[Assignment]) -> Json | None:
        """One member, from the modules that were found there and the assignments that may have made them."""
        values = [(value, it) for it in made for value in branches(it.value) if not isinstance(value, ast.Constant)]
        possible = [classes_of(value, it.scope) for value, it in values]
        member: Json = {}
        own = getattr(children[0], "built_with", None) or config
        if any((getattr(it, "built_with", None) or config) is not own for it in children):
            own = None
        if own is not config:
            member["config"] = path_to(own, config) if own else ""
        is_followed = len(values) == 1 and possible[0] == [type(children[0])] and own is config
        call = Assignment(values[0][0], values[0][1].sizes, values[0][1].scope, True) if is_followed else None
        seen = list(dict.fromkeys(map(type, children)))
        kinds = [self.module([it for it in children if type(it) is cls], own, call) for cls in seen]
        kinds += [self.unbuilt(cls) for classes in possible for cls in classes or () if cls not in seen]
        auto = (
            len(values) == 1 and values[0][0] and re.match(r"(AutoModel\w*)\.from_config\(", ast.unparse(values[0][0]))
        )
        if auto and member.get("config"):
            member["auto"] = auto[1]
        elif not possible or None in possible:
            member["open"] = True
        if not any(kinds):
            return None
        return (
            {"kinds": list(dict.fromkeys(filter(None, kinds)))} | member | ({"optional": True} if None in kinds else {})
        )

    def unbuilt(self, cls: type) -> str | None:
        """A class that another config would choose, of which only the members' names are known."""
        if cls in (nn.Identity, nn.Dropout):
            return None
        if cls.__module__.startswith("torch."):
            return self.intern(
                {"members": {name: {"optional": True} for name in ("weight", "bias")}, "open": True}, self.modules
            )
        constructor = read_constructor(cls, None)
        names = [name for name, made in constructor.assignments.items() if may_hold_weights(made)]
        described = {"members": {name: {"optional": True} for name in names}} | (
            {"open": True} if constructor.is_open else {}
        )
        return self.intern(described, self.modules) if names else None

    def members(self, instances: list[nn.Module], config: Config, call: Assignment | None) -> Json:
        constructor = read_constructor(type(instances[0]), call)
        held = [
            tensors_of(it) | {name: child for name, child in it._modules.items() if child is not None}
            for it in instances
        ]
        members: dict[str, Json] = {}
        for name in dict.fromkeys([*(name for each in held for name in each), *constructor.assignments]):
            made, found = constructor.assignments.get(name, []), [each[name] for each in held if name in each]
            is_certain = name in constructor.certain and len(found) == len(held)
            is_certain = is_certain and all(isinstance(value, ast.Call) for it in made for value in branches(it.value))
            if not found and type(instances[0]).__module__ == "transformers.activations":
                continue
            if not found:
                member = (
                    {}
                    if name not in constructor.certain or len(made) > 1 or isinstance(made[0].value, ast.IfExp)
                    else None
                )
                member = member if may_hold_weights(made) else None
            elif isinstance(found[0], nn.Module):
                member = self.submodules([it for it in found if isinstance(it, nn.Module)], config, made)
                if member is None and len(made) > 1 and may_hold_weights(made):
                    member, is_certain = {}, False
            else:
                member = shape_of(sizes_of_tensor(made), found, config)
            if member is None:
                continue
            if not made and name == getattr(instances[0], "base_model_prefix", None):
                member, is_certain = {"kinds": member["kinds"]}, True
            flag = len(made) == 1 and isinstance(made[0].value, ast.Call) and flag_of(made[0].condition, config)
            if not is_certain or (member.get("open") and re.search("norm|ln|act", name)):
                member |= {"when": flag} if flag and "optional" not in member else {"optional": True}
            members[name] = member
        described: Json = {"members": members}
        if choices := [names for names in constructor.choices if set(names) <= set(members)]:
            described["choices"] = choices
        return described | ({"open": True} if constructor.is_open and members else {})


def may_hold_weights(made: list[Assignment]) -> bool:
    calls = [(value, it.scope) for it in made for value in branches(it.value) if isinstance(value, ast.Call)]
    plain = r"(getattr|int|float|len|max|min|list|tuple|bool|math\.\w+|nn\.(Dropout|Identity)|config\.[\w.]+)$"
    return any(not re.match(plain, ast.unparse(value.func)) for value, _ in calls)


def sizes_of_tensor(made: list[Assignment]) -> list[Size]:
    """From such as `nn.Parameter(torch.empty(a, b))`."""
    value = made[0].value if len(made) == 1 else None
    if isinstance(value, ast.Call) and re.search(r"Parameter$|Buffer$", ast.unparse(value.func)) and value.args:
        value = value.args[0]
    if not (
        isinstance(value, ast.Call)
        and re.fullmatch(r"torch\.(empty|zeros|ones|randn)", ast.unparse(value.func))
        and value.args
    ):
        return []
    sizes = value.args[0].elts if isinstance(value.args[0], ast.Tuple | ast.List) else value.args
    return [size_of(size, made[0].sizes) for size in sizes]
