"""Puts stored values in the place of the job's own. All is checked first, and changed later."""

import copy
import random
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy
import torch

Stateful = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to get an object's state, and how to set it."""

DICT_TYPES = "restitch_dict_types_v1"
"""DCP keeps no dict's type. Below this name lies an empty one for each that has another, such as a `Counter`."""


def stateful(value: Any) -> Stateful | None:
    if callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None)):
        return value.state_dict, value.load_state_dict
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, numpy.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    return (value.getstate, value.setstate) if isinstance(value, random.Random) else None


def is_empty(value: object) -> bool:
    """Whether DCP would store nothing of it."""
    return isinstance(value, Mapping) and all(map(is_empty, value.values()))


def with_items(template: Mapping[Any, Any], items: Mapping[Any, Any]) -> Any:
    """`items`, in a dict of the template's type."""
    if not isinstance(template, dict):
        return dict(items)
    made = copy.copy(template)
    _refill(made, items)
    return made


def _refill(mapping: MutableMapping[Any, Any], items: Mapping[Any, Any]) -> None:
    mapping.clear()
    for key, item in items.items():  # A Counter's `update` would add.
        mapping[key] = item


def captured(value: Any) -> Any:
    """`value`, with each stateful object replaced by its state."""
    if methods := stateful(value):
        return captured(methods[0]())
    if isinstance(value, Mapping):
        return with_items(value, {key: captured(item) for key, item in value.items()})
    return type(value)(map(captured, value)) if type(value) in (list, tuple) else value


class Restorer:
    def __init__(self, dict_types: Mapping[str, tuple[Mapping[Any, Any]]]) -> None:
        self.missing: list[str] = []
        self.changes: list[Callable[[], object]] = []
        self._dict_types = dict_types

    def restore(self, name: str, stored: Any, current: Any, *, in_place: bool, is_record: bool = True) -> Any:
        """What is to stand where `current` does. A record's keys are fixed, and a dict below it may have had others."""
        if methods := stateful(current):
            if stateful(stored):  # A trainer's own torch.save keeps a generator whole.
                stored = captured(stored)
            state = self.restore(name, stored, methods[0](), in_place=False, is_record=False)
            self.changes.append(lambda: methods[1](state))
            return current
        if isinstance(stored, torch.Tensor):
            return self._tensor(stored, current, in_place)
        if isinstance(stored, Mapping):
            return self._mapping(name, stored, current, in_place, is_record)
        if type(stored) not in (list, tuple):
            return stored
        own = current if isinstance(current, list | tuple) else ()
        items = [
            self.restore(f"{name}.{at}", item, own[at] if at < len(own) else None, in_place=in_place, is_record=False)
            for at, item in enumerate(stored)
        ]
        if not (in_place and isinstance(current, list)):
            return type(stored)(items)
        self.changes.append(lambda: current.__setitem__(slice(None), items))
        return current

    def _tensor(self, stored: torch.Tensor, current: Any, in_place: bool) -> Any:
        if not isinstance(current, torch.Tensor):
            return stored
        if not in_place or (current.shape, current.dtype) != (stored.shape, stored.dtype):
            return stored.to(current.device)
        self.changes.append(lambda: current.copy_(stored))
        return current

    def _mapping(self, name: str, stored: Mapping[Any, Any], current: Any, in_place: bool, is_record: bool) -> Any:
        own = current if isinstance(current, Mapping) else {}
        (template,) = self._dict_types.get(name) or (own if type(stored) is dict else stored,)
        keys = {str(key): key for key in own}  # dcp.save makes every key a string.
        items = {}
        for spelling, item in stored.items():
            key = spelling if spelling in own else keys.get(spelling, spelling)
            items[key] = self.restore(f"{name}.{key}", item, own.get(key), in_place=in_place, is_record=False)
        for key, item in own.items():
            is_needed = is_record or stateful(item) is not None
            if key not in items and (is_needed or is_empty(item)):
                items[key] = item
                self.missing += [] if is_empty(item) else [f"{name}.{key}"]
        if not (in_place and isinstance(current, MutableMapping)):
            return with_items(template, items)
        self.changes.append(lambda: _refill(current, items))
        return current
