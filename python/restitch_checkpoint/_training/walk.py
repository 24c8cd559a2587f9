"""Takes a job's nested state apart into tensors and values, under the names that torch's DCP gives them."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from .._errors import RestitchError
from .manifest import Manifest, Path, name_of
from .shards import is_tensor
from .values import stateful

EXTRA_STATE = "extra_state"

Assign = Callable[[Any], object]

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_MAX_DEPTH = 200


@dataclass
class Value:
    """A plain value, or a dict or list with no tensor in it."""

    path: Path
    value: Any
    assign: Assign
    is_borrowed: bool
    """Whether it came from a `state_dict`, so that only `load_state_dict` may change what it refers to."""


class Optimizer(NamedTuple):
    path: Path
    optimizer: torch.optim.Optimizer
    is_merged: bool
    """Whether it shares one flat dict with others, in which a group's options are listed under each parameter."""


class Walk:
    """With `only`, other keys at the top are left out. Optimizers are set aside, since they need every name."""

    def __init__(self, state: Any, only: str | None = None) -> None:
        self.manifest = Manifest()
        self.values: list[Value] = []
        self.optimizers: list[Optimizer] = []
        self.extra_state: Value | None = None
        self.collections: list[dict[str, object]] = []
        """Containers of tensors, which may have had more members when they were saved."""
        self.finishers: list[Callable[[], object]] = []
        """They hand each stateful object its filled state, the innermost first."""
        self.paths: dict[int, list[Path]] = {}
        """Where each tensor stands, by its `id`."""
        self._only = only
        self.visit(state, (), lambda _: None, False)

    def visit(self, value: Any, path: Path, assign: Assign, is_borrowed: bool) -> None:
        top = path[0] if len(path) == 1 else None
        if top is not None and self._only not in (None, top):
            return
        if len(path) > _MAX_DEPTH:
            raise RestitchError("invalid", f"the state contains itself, or is over {_MAX_DEPTH} deep")
        if top == EXTRA_STATE:
            self.extra_state = Value(path, value, assign, is_borrowed)
        elif is_tensor(value):
            # A model's buffers, such as a batch norm's statistics, may differ between the ranks that hold them.
            is_model = "model" in path or str(path[-1]).endswith(("running_mean", "running_var"))
            self._tensor(value, path, None if is_model else True)
        elif isinstance(value, nn.Module):
            self._module(value, path)
        elif isinstance(value, torch.optim.Optimizer):
            self.optimizers.append(Optimizer(path, value, False))
        elif top is not None and _is_list_of(torch.optim.Optimizer, value):
            self.optimizers += [Optimizer(path, optimizer, True) for optimizer in value]
        elif top == "model" and _is_list_of(nn.Module, value):
            for module in value:
                self._module(module, path)
        elif methods := stateful(value):
            own = [methods[0]()]
            self.visit(own[0], path, functools.partial(own.__setitem__, 0), True)
            self.finishers.append(lambda: methods[1](own[0]))
        elif path and _is_plain(value, len(path)):
            self.values.append(Value(path, value, assign, is_borrowed))
        else:
            self._container(value, path, is_borrowed)

    def _container(self, value: Any, path: Path, is_borrowed: bool) -> None:
        is_mapping = isinstance(value, Mapping)
        if not is_mapping and not path:
            raise RestitchError("invalid", 'the state must be a dict of named parts, such as {"model": model}')
        if isinstance(value, tuple):
            raise RestitchError("invalid", "a tuple cannot be filled", tensor=name_of(path), hint="Use a list")
        children = {
            key: (*path, str(key) if is_mapping else key) for key in (value if is_mapping else range(len(value)))
        }
        if path and "model" not in path:
            self.collections.append({"name": name_of(path), "members": list(map(name_of, children.values()))})
        for key, child in children.items():
            self.visit(value[key], child, functools.partial(_set_item, value, key), is_borrowed)

    def _tensor(self, value: Any, path: Path, must_agree: bool | None) -> None:
        self.manifest.add(path, value, must_agree)
        self.paths.setdefault(id(value), []).append(path)

    def _module(self, module: nn.Module, path: Path) -> None:
        prefixes = []
        for name, part in module.named_modules(remove_duplicate=False):
            if isinstance(part, FullyShardedDataParallel):
                reason = "it is wrapped in FullyShardedDataParallel (FSDP1), which flattens its parameters"
                hint = (
                    "Shard it with `fully_shard`, or pass an object whose `state_dict` calls torch's `get_state_dict`"
                )
                raise RestitchError("unsupported", reason, tensor=name_of(path), hint=hint)
            if isinstance(part, DistributedDataParallel):
                prefixes.append(_WRAPPER.sub("", f"{name}.".lstrip(".")))
        state = module.state_dict(keep_vars=True)
        # Only now, since `state_dict` makes FSDP2 put its sharded parameters back.
        own = {*map(id, module.parameters()), *map(id, module.buffers())}
        for key, value in state.items():
            name = _WRAPPER.sub("", key)
            for prefix in reversed(prefixes):
                name = prefix + name.removeprefix(f"{prefix}module.") if name.startswith(f"{prefix}module.") else name
            if is_tensor(value):
                self._tensor(value, (*path, name), None)
            else:
                self.visit(value, (*path, name), functools.partial(_set_item, state, key), True)
        # Parameters and buffers are filled where they lie. What a hook or `get_extra_state` made is not.
        if any(id(value) not in own for value in state.values()):
            self.finishers.append(lambda: module.load_state_dict(state))


def _set_item(container: Any, key: object, value: object) -> None:
    container[key] = value


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, kind) for item in value)


def _is_plain(value: Any, depth: int, in_tuple: bool = False) -> bool:
    """As in DCP, a tuple is one value even with tensors in it."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        in_tuple = in_tuple or isinstance(value, tuple)
        return depth <= _MAX_DEPTH and all(_is_plain(item, depth + 1, in_tuple) for item in items)
    return isinstance(value, int | float | str) or (not stateful(value) and (in_tuple or not is_tensor(value)))
