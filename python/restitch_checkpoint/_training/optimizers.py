"""A torch optimizer's state, by the names of its parameters, as torch's `get_state_dict` has it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._errors import RestitchError
from .manifest import Path, name_of
from .walk import Optimizer, Walk

Stored = Mapping[str, Mapping[str, Mapping[str, Any]]]
"""The entries of a checkpoint's optimizers, by the name of their parameter or group, and then by their own key."""

_JOBS_OWN = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
"""Options that say how this job runs its optimizer, and nothing of the run so far."""


def index_stored(entries: Sequence[Mapping[str, Any]]) -> Stored:
    stored: dict[str, dict[str, Mapping[str, Any]]] = {}
    for entry in entries:
        owner, _, key = entry["name"].rpartition(".")
        stored.setdefault(_plain(owner), {})[key] = entry
    return stored


def _plain(name: str) -> str:
    """A weight is the same with or without LoRA around it."""
    return name.replace(".base_layer.", ".")


def _parameter_names(walk: Walk, optimizer: Optimizer) -> list[list[str]]:
    """For each parameter in order, its name and then those of the weights tied to it."""
    parameters = [parameter for group in optimizer.optimizer.param_groups for parameter in group["params"]]
    if any(id(parameter) not in walk.paths for parameter in parameters):
        reason, hint = "one of its parameters is in no module of the state", "Add that module to the state"
        raise RestitchError("invalid", reason, tensor=name_of(optimizer.path), hint=hint)
    found = [walk.paths[id(parameter)] for parameter in parameters]
    tops = {paths[0][0] for paths in found}
    implied = tops if len(tops) == 1 else {"model"}
    return [[name_of(path[1:] if path[0] in implied and path[1:] else path) for path in paths] for paths in found]


def add_for_save(walk: Walk, optimizer: Optimizer) -> None:
    path, state = optimizer.path, optimizer.optimizer.state_dict()
    indexes = [index for group in state["param_groups"] for index in group["params"]]
    names = {index: names[0] for index, names in zip(indexes, _parameter_names(walk, optimizer), strict=True)}

    def add(value: object, *keys: str | int) -> None:
        walk.visit(value, (*path, name_of(keys)) if optimizer.is_merged else (*path, *keys), lambda _: None, True)

    for index, values in state["state"].items():
        for key, value in values.items():
            add(value, "state", names[index], str(key))
    for number, group in enumerate(state["param_groups"]):
        members = [names[index] for index in group["params"]]
        for key, value in {**group, "params": members}.items():
            if not optimizer.is_merged:
                add(value, "param_groups", number, key)
            elif key not in ("params", "param_names"):
                for member in members:
                    add(value, "param_groups", member, key)
    for key in state.keys() - {"state", "param_groups"}:
        add(state[key], key)


class OptimizerLoad:
    """Allocates what the checkpoint has for each parameter. A fresh optimizer has nothing that a load could fill."""

    def __init__(self, walk: Walk, optimizer: Optimizer, stored: Stored) -> None:
        self._optimizer, self._prefix, self._stored = optimizer.optimizer, name_of(optimizer.path), stored
        self._parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        self._names = _parameter_names(walk, optimizer)
        self._state = self._optimizer.state_dict()
        self._tensors: dict[str, torch.Tensor] = {}
        self.wanted: list[Path] = []
        """The plain values to ask for."""
        self._groups: list[Mapping[str, Mapping[str, Any]]] = []
        while group := stored.get(f"{self._prefix}.param_groups.{len(self._groups)}"):
            self._groups.append(group)
        for index in range(len(self._parameters)):
            # An optimizer's own `state_dict` numbers its parameters.
            self._names[index] += [] if optimizer.is_merged else [str(index)]
            for key, entry in self._entries("state", index).items():
                if "shape" in entry:
                    self._tensors[entry["name"]] = self._allocate(self._parameters[index], key, entry)
                    walk.manifest.add((entry["name"],), self._tensors[entry["name"]])
                else:
                    self.wanted.append((entry["name"],))
        options = [*self._groups, *(self._entries("param_groups", index) for index in range(len(self._parameters)))]
        self.wanted += {(entry["name"],): None for group in options for entry in group.values()}
        if not any(options):
            self.wanted.append((f"{self._prefix}.param_groups.0.params",))
        for key in self._state.keys() - {"state", "param_groups"}:
            assign = functools.partial(self._state.__setitem__, key)
            walk.visit(self._state[key], (*optimizer.path, key), assign, True)
        self._is_found = False

    def _entries(self, part: str, index: int) -> Mapping[str, Mapping[str, Any]]:
        if part == "param_groups" and self._groups:
            return {}
        owners = (_plain(f"{self._prefix}.{part}.{name}") for name in self._names[index])
        return next((self._stored[owner] for owner in owners if owner in self._stored), {})

    def _allocate(self, parameter: torch.Tensor, key: str, entry: Mapping[str, Any]) -> torch.Tensor:
        own = self._optimizer.state.get(parameter, {}).get(key)
        if isinstance(own, torch.Tensor):
            return own
        dtype, shape = getattr(torch, entry["dtype"]), tuple(entry["shape"])
        if key == "step" or (not shape and parameter.ndim > 0):
            return torch.empty(shape, dtype=dtype)
        is_torchs = type(self._optimizer).__module__.startswith("torch.optim.")
        if is_torchs and parameter.is_floating_point():
            dtype = parameter.dtype  # So that a narrower one needs `cast`, rather than being rounded in silence.
        if shape == parameter.shape or key in ("exp_avg", "momentum_buffer"):
            return torch.empty_like(parameter, dtype=dtype)
        return parameter.new_empty(shape, dtype=dtype)

    def prepare(self, values: Mapping[str, Any], missing: set[str]) -> list[str]:
        """Builds the state to load, and gives the names that the checkpoint lacks."""
        by_member: dict[str, dict[str, Any]] = {}
        for group in self._groups:
            options = {key: values[entry["name"]] for key, entry in group.items() if entry["name"] in values}
            by_member |= {_plain(str(member)): options for member in options.get("params", [])}
        numbered = [member for member in by_member if member.isdigit()]
        if numbered and len(numbered) != len(self._parameters):
            reason = f"it was saved by number for {len(numbered)} parameters, and has {len(self._parameters)}"
            raise RestitchError("invalid", reason, tensor=self._prefix)
        lacking, index = [], 0
        for number, group in enumerate(self._state["param_groups"]):
            found = []
            for member in group["params"]:
                names, flat = self._names[index], self._entries("param_groups", index)
                options = {key: values[entry["name"]] for key, entry in flat.items() if entry["name"] in values}
                options = next((by_member[_plain(name)] for name in names if _plain(name) in by_member), options)
                if options:
                    found.append((names[0], options))
                    self._state["state"][member] = self._state_of(index, values, missing)
                elif self._parameters[index].requires_grad:
                    lacking.append(f"{self._prefix}.state.{names[0]}")
                index += 1
            self._is_found |= bool(found)
            lacking += self._take_options(group, found, f"{self._prefix}.param_groups.{number}")
        # Where the optimizer as a whole is missing, the sidecar has already judged that.
        return [] if any(name_of(path) in missing for path in self.wanted) else lacking

    def _state_of(self, index: int, values: Mapping[str, Any], missing: set[str]) -> dict[str, Any]:
        names = {key: entry["name"] for key, entry in self._entries("state", index).items()}
        return {key: self._tensors.get(name, values.get(name)) for key, name in names.items() if name not in missing}

    def _take_options(self, group: dict[str, Any], found: list[tuple[str, Any]], name: str) -> list[str]:
        if not found:
            return []
        first_name, first = found[0]
        for key in first.keys() - _JOBS_OWN:
            odd = next((other for other, options in found if options.get(key) != first[key]), None)
            if odd is None:
                own = group.get(key)
                is_tensor = isinstance(own, torch.Tensor)
                group[key] = torch.as_tensor(first[key]).to(own) if is_tensor else first[key]
            elif key in group:
                reason = f"{first_name} and {odd} are in one group, and were saved with different values"
                raise RestitchError("invalid", reason, tensor=f"{name}.{key}", hint="Group the parameters as they were")
        # Switches come and go with torch's versions. The lack of a number means another kind of optimizer.
        needed = [key for key, value in self._optimizer.defaults.items() if not isinstance(value, bool | None)]
        return [f"{name}.{key}" for key in needed if key not in first]

    def finish(self) -> None:
        if not self._is_found:
            return
        self._state["state"] = {index: state for index, state in self._state["state"].items() if state}
        self._optimizer.load_state_dict(self._state)
        # torch casts state to its parameter's dtype, which would round what other optimizers keep wider.
        indexes = [index for group in self._state["param_groups"] for index in group["params"]]
        for index, parameter in zip(indexes, self._parameters, strict=True):
            loaded = self._optimizer.state.get(parameter, {})
            for key, value in self._state["state"].get(index, {}).items():
                own = loaded.get(key)
                if key != "step" and isinstance(own, torch.Tensor) and own.dtype != getattr(value, "dtype", own.dtype):
                    loaded[key] = value.to(own.device)
