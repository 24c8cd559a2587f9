import argparse
import gc
import math
import os

import numpy as np
import pytest
import torch

import restitch_checkpoint as rc
from restitch_checkpoint import _window

VALUES = torch.arange(60.0).reshape(3, 4, 5)


class Unknown:
    def __reduce__(self):
        return (os.system, ("exit 1",))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    cycle = [1]
    cycle.append(cycle)
    state = {
        "w": VALUES,
        "tied": VALUES,
        "half": VALUES.bfloat16() / 7,
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
        "values": {0: (1, 1.0, -0.0, 2**70, math.inf), "$int": b"ab", (1, 2): {3}},
        "args": argparse.Namespace(lr=0.1, order=np.arange(6, dtype=">i4").reshape(2, 3).T, seed=np.uint32(7)),
        "cycle": cycle,
        "unknown": Unknown(),
    }
    path = tmp_path_factory.mktemp("open") / "state.pt"
    torch.save(state, path)
    with rc.open(path) as checkpoint:
        yield state, checkpoint


@pytest.mark.parametrize(
    "index",
    [(), 1, -1, np.s_[1:, 2], np.s_[..., 1:-1], np.s_[::2, ..., ::-2], np.s_[:, 3:1], np.s_[2, 3, 4], np.s_[:99, 1::5]],
)
def test_any_slice_is_numpys(saved, index):
    tensor, expected = saved[1].tensor("w")[index], VALUES.numpy()[index]
    assert tensor.shape == expected.shape
    np.testing.assert_array_equal(tensor.read().numpy(), expected, strict=True)
    np.testing.assert_array_equal(tensor.read(framework="numpy"), expected, strict=True)


def test_slices_and_casts_compose(saved):
    part = saved[1].tensor("w")[::-1][1:, ::2].cast(torch.bfloat16)[0].read()
    assert part.dtype == torch.bfloat16 and torch.equal(part, VALUES[1, ::2].bfloat16())


@pytest.mark.parametrize("index", [3, (0, 0, 0, 0), [0, 1], True, None, np.s_[..., ...], np.s_[::0]])
def test_a_wrong_index_is_refused(saved, index):
    with pytest.raises(rc.RestitchError, match=r"not an index of shape \[3, 4, 5\]"):
        saved[1].tensor("w")[index]


def test_numpy_gets_bfloat16_as_float32(saved):
    state, checkpoint = saved
    values = checkpoint.tensor("half").read(framework="numpy")
    np.testing.assert_array_equal(values, state["half"].float().numpy(), strict=True)


def test_objects_keep_their_types_and_nothing_is_run(saved):
    state, checkpoint = saved
    assert repr(checkpoint.get("values")) == repr(state["values"])
    args = checkpoint.objects["args"]
    assert args.lr == 0.1 and type(args.seed) is np.uint32 and args.order.tolist() == state["args"].order.tolist()
    cycle = checkpoint.get("cycle")
    assert cycle[1] is cycle
    assert checkpoint.get("unknown") == {"__class__": "posix.system", "__args__": ["exit 1"]}


def test_read_all_goes_through_a_small_window(saved, monkeypatch):
    monkeypatch.setattr(_window, "WINDOW_BYTES", 130)
    (state, checkpoint), seen = saved, []
    loaded = checkpoint.read_all(on_progress=seen.append)
    for name in ["w", "tied", "half", "scalar", "empty"]:
        torch.testing.assert_close(loaded[name], state[name], rtol=0, atol=0)
    assert seen[-1].bytes_done == seen[-1].bytes_total


def test_every_dtype_is_torchs(fixtures):
    (path,) = (fixtures / "torch-save/all-dtypes").glob("**/*.pt")
    with rc.open(path) as checkpoint:
        for name, expected in torch.load(path).items():
            tensor = checkpoint.tensor(name).read()
            assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
            assert torch.equal(tensor.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))


def test_a_wrong_name_says_what_is_there(saved):
    with pytest.raises(rc.RestitchError) as caught:
        saved[1].tensor("args.rate")
    assert (caught.value.code, caught.value.tensor) == ("not-found", "args.rate") and "lr" in caught.value.hint


def test_the_process_lasts_as_long_as_a_tensor_does(saved):
    tensor = rc.open(saved[1].path).tensor("w")
    pid = tensor._window._sidecar.pid
    gc.collect()
    assert torch.equal(tensor.read(), VALUES)
    del tensor
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
