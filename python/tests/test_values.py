"""What is no tensor comes back as it was, and nothing in a file is executed."""

import argparse
import collections
import random

import numpy
import pytest
import torch

from restitch_checkpoint import Checkpointer, RestitchError


class Holder:
    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


class Stranger:
    pass


@pytest.fixture(scope="module")
def checkpointer(tmp_path_factory):
    with Checkpointer(tmp_path_factory.mktemp("run"), sync=False) as made:
        yield made


def test_values_keep_their_types(checkpointer):
    values = {
        "numbers": [1, 1.0, True, None, 2**70, float("inf"), -0.0, 1j],
        "nested": {"pair": (1, (2.0, "é")), "bytes": b"\x00\xff", "nothing": b"", "emptied": {}},
        "by_step": {10: 0.5, (1, 2): {3: "x"}},
        "counts": collections.Counter({4: 2}),
        "grouped": collections.defaultdict(list, a=[1]),
        "history": [{"loss": 2.0}, {"loss": 1.5}],
        "others": [{1, 2}, collections.deque([1], 3), numpy.float32(0.1), numpy.arange(3), torch.bfloat16],
        "args": argparse.Namespace(rate=1.0),
    }

    def fresh():
        return dict.fromkeys(values) | {"nested": {"emptied": {"a": 1}}, "history": [], "args": argparse.Namespace()}

    checkpointer.save({"holder": Holder(**values), "step": 3, "extra_state": values}, iteration=1)
    state = {"holder": Holder(**fresh()), "step": 0, "extra_state": fresh()}
    assert checkpointer.load(state).unused == []
    assert state["step"] == 3
    for loaded in (state["holder"].values, state["extra_state"]):
        assert {key: repr(value) for key, value in loaded.items()} == {key: repr(it) for key, it in values.items()}


def test_generators_and_tensors_in_extra_state_are_filled_in_place(checkpointer):
    def own(seed):
        generators = [torch.Generator().manual_seed(seed), random.Random(seed), numpy.random.default_rng(seed)]
        return {"generators": generators, "loader": Holder(at=seed), "seen": torch.full((2,), seed)}

    def draws(generators):
        return torch.rand(1, generator=generators[0]).item(), generators[1].random(), generators[2].random()

    saved, fresh = own(1), own(2)
    held = dict(fresh)
    checkpointer.save({"step": 1, "extra_state": saved}, iteration=2)
    checkpointer.load({"extra_state": fresh})
    assert draws(held["generators"]) == draws(saved["generators"])
    assert held["loader"].values == {"at": 1} and held["seen"].tolist() == [1, 1]


def test_schedulers_go_on(checkpointer):
    def rates(state, count):
        for _ in range(count):
            state["optimizer"].step()
            state["scheduler"].step()
            yield state["optimizer"].param_groups[0]["lr"]

    def job(milestone):
        model, schedulers = torch.nn.Linear(1, 1), torch.optim.lr_scheduler
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        parts = [schedulers.LambdaLR(optimizer, lambda step: step / 2), schedulers.MultiStepLR(optimizer, [milestone])]
        return {"model": model, "optimizer": optimizer, "scheduler": schedulers.SequentialLR(optimizer, parts, [2])}

    saved, fresh = job(3), job(9)
    list(rates(saved, 3))
    checkpointer.save(saved, iteration=3)
    checkpointer.load(fresh)
    assert list(rates(fresh, 3)) == list(rates(saved, 3)) == [1.0, 0.1, 0.1]


def test_what_cannot_be_saved_or_trusted_is_named(checkpointer):
    with pytest.raises(RestitchError, match='"holder": it cannot be saved'):
        checkpointer.save({"holder": Holder(key=lambda: 0)}, iteration=4)
    checkpointer.save({"holder": Holder(key=Stranger())}, iteration=4)
    with pytest.raises(RestitchError, match="needs test_values.Stranger"):
        checkpointer.load({"holder": Holder(key=None)})
    with torch.serialization.safe_globals([Stranger]):
        with pytest.raises(RestitchError, match="holder.newer.*does not have it"):
            checkpointer.load({"holder": Holder(key=None, newer=1)})
        state = {"holder": Holder(key=None, newer=1)}
        assert checkpointer.load(state, strict=False).missing == ["holder.newer"]
    assert isinstance(state["holder"].values["key"], Stranger) and state["holder"].values["newer"] == 1
