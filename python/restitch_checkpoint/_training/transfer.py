"""What the sidecar asks of a state during one save or load. src/sidecar/training/state.ts is the other end."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._sidecar import Handler
from . import archive
from .manifest import Path, name_of
from .optimizers import OptimizerLoad, add_for_save, index_stored
from .staging import StagingBuffer
from .values import DICT_TYPES, Restorer, captured, is_empty, with_items
from .walk import EXTRA_STATE, Walk

_EXTRA_STATE_NAME = "extraState"


class _Transfer:
    _walk: Walk

    def __init__(self, state: object, buffer: StagingBuffer) -> None:
        self._state, self._buffer = state, buffer

    def _listing(self, values: Sequence[tuple[Path, bool]]) -> dict[str, object]:
        extra = self._walk.extra_state
        return {
            "tensors": self._walk.manifest.encode(),
            "values": values,
            "extraState": extra and {"optional": is_empty(extra.value)},
            "collections": self._walk.collections,
        }


class Saving(_Transfer):
    def handlers(self) -> dict[str, Handler]:
        return {"walk": self._list, "stage": lambda ranges: self._buffer.stage(self._walk.manifest, ranges)}

    def _list(self, request: Mapping[str, Any]) -> object:
        walk = self._walk = Walk(self._state, request.get("only"))
        for optimizer in walk.optimizers:
            add_for_save(walk, optimizer)
        types: dict[str, object] = {}
        paths = [leaf.path for leaf in walk.values]
        values = {name_of(leaf.path): _with_plain_dicts(leaf.value, name_of(leaf.path), types) for leaf in walk.values}
        if types:
            paths.append((DICT_TYPES,))
            values[DICT_TYPES] = types
        if walk.extra_state:
            values[_EXTRA_STATE_NAME] = captured(walk.extra_state.value)
        return {**self._listing([(path, False) for path in paths]), "archive": archive.dump(values)}


def _with_plain_dicts(value: Any, name: str, types: dict[str, object]) -> object:
    if isinstance(value, Mapping):
        if isinstance(value, dict) and type(value) is not dict:
            types[name] = (with_items(value, {}),)
        return {key: _with_plain_dicts(item, f"{name}.{key}", types) for key, item in value.items()}
    if type(value) is list:
        return [_with_plain_dicts(item, f"{name}.{index}", types) for index, item in enumerate(value)]
    return value


class Loading(_Transfer):
    def handlers(self) -> dict[str, Handler]:
        return {
            "walk": self._list,
            "prepare": self._prepare,
            "take": lambda ranges: self._buffer.take(self._walk.manifest, ranges),
            "finish": self._finish,
        }

    def _list(self, request: Mapping[str, Any]) -> object:
        walk = self._walk = Walk(self._state, request.get("only"))
        stored = index_stored(json.loads(request["optimizers"]))
        self._optimizers = [OptimizerLoad(walk, optimizer, stored) for optimizer in walk.optimizers]
        # A dict is asked for whole, since it may have had other keys.
        wanted = {leaf.path: is_empty(leaf.value) for leaf in walk.values}
        wanted |= {(DICT_TYPES,): True} if wanted else {}
        wanted |= {path: False for optimizer in self._optimizers for path in optimizer.wanted}
        return self._listing(list(wanted.items()))

    def _prepare(self, found: Mapping[str, Any]) -> list[str]:
        leaves = {name_of(leaf.path): leaf for leaf in self._walk.values}
        if self._walk.extra_state:
            leaves[_EXTRA_STATE_NAME] = self._walk.extra_state
        values = archive.load(found["archive"], {name: captured(leaf.value) for name, leaf in leaves.items()})
        restorer = self._restorer = Restorer(values.get(DICT_TYPES, {}))
        self._assignments = []
        for name, leaf in leaves.items():
            if name in values:
                label = EXTRA_STATE if name == _EXTRA_STATE_NAME else name
                value = restorer.restore(label, values[name], leaf.value, in_place=not leaf.is_borrowed)
                self._assignments += [] if value is leaf.value else [(leaf.assign, value)]
        missing = set(found["missing"])
        return restorer.missing + [name for it in self._optimizers for name in it.prepare(values, missing)]

    def _finish(self, _: None) -> None:
        for change in self._restorer.changes:
            change()
        for assign, value in self._assignments:
            assign(value)
        for optimizer in self._optimizers:
            optimizer.finish()
        for finish in self._walk.finishers:
            finish()
