import json
import os
import shutil
import signal
import struct

import pytest
from safetensors.torch import load_file

import restitch_checkpoint as rc


def test_convert_verify_and_diff(fixtures, tmp_path):
    source, out, seen = fixtures / "hf/llama-gqa/checkpoint", tmp_path / "out.pt", []
    result = rc.convert(source, out, weights_only=True, dtype="float16", threads=None, on_progress=seen.append)
    assert (result.from_, result.to, result.bytes) == ("hf", "torch", out.stat().st_size)
    assert [file.name for file in result.files] == ["out.pt"]
    assert seen[-1].bytes_done == seen[-1].bytes_total == result.bytes

    report = rc.verify(out)
    assert report.ok and report.checksummed_bytes > 0
    difference = rc.diff(source, out).differences[0]
    assert (difference.kind, difference.b) == ("values", None) and 0 < difference.absolute.value < 1e-2


def test_latest_and_prune(fixtures, tmp_path):
    run = shutil.copytree(fixtures / "run-dir/two-iterations/checkpoint", tmp_path / "run")
    newest = rc.latest(run)
    result = rc.prune(run, keep=1)
    assert [step.iteration for step in result.kept] == [newest.iteration]
    assert len(result.removed) == 1 and not os.path.exists(result.removed[0].path)


def test_a_run_is_listed_watched_and_averaged(fixtures, tmp_path):
    run = fixtures / "run-dir/two-iterations/checkpoint"
    first, second = rc.steps(run, stats=["*lm_head*"]).steps
    assert first.tensors[0].change is None and second.tensors[0].change > 0

    told = []
    result = rc.watch(run, tmp_path / "steps", to="safetensors", weights_only=True, once=True, on_step=told.append)
    assert told == result.steps and [step.status for step in told] == ["converted"] * 2

    out = tmp_path / "mean.safetensors"
    assert rc.average(run, out, last=2, weights=[1, 0.5]).sources == [first.path, second.path]
    name = first.tensors[0].name
    a, b = (load_file(step.destination)[name] for step in told)
    assert load_file(out)[name].equal((1 / 1.5 * a.float() + 0.5 / 1.5 * b.float()).to(a.dtype))


def test_an_import_is_cached(fixtures, tmp_path, monkeypatch):
    monkeypatch.setenv("RESTITCH_CACHE", str(tmp_path))
    first, second = (rc.import_checkpoint(fixtures / "hf/llama-gqa/checkpoint") for _ in range(2))
    assert (first.cached, second.cached) == (False, True)
    assert second.path.startswith(str(tmp_path))


def test_a_hint_spells_options_as_python_does(fixtures, tmp_path):
    with pytest.raises(rc.RestitchError) as caught:
        rc.convert(fixtures / "hf/llama-gqa/checkpoint", tmp_path / "out.pt", max_shard_size=1)
    assert "`max_shard_size`" in caught.value.reason and '`to="hf"`' in caught.value.hint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weightsOnly": True}, "no option `weightsOnly`. Choose from weights_only"),
        ({"include": "model.*"}, r"`include` cannot be 'model.\*'. It takes Sequence\[str\]"),
        ({"overwrite": "no"}, "It takes bool"),
        ({"ranks": True}, "It takes int"),
        ({"dtype": "half"}, "bfloat16"),
        ({"distributed": {"rank": 0, "size": 2}}, "no option `size`"),
    ],
)
def test_a_wrong_option_is_refused(options, message, tmp_path):
    with pytest.raises(rc.RestitchError, match=message):
        rc.convert(tmp_path, tmp_path / "out", **options)


def test_ctrl_c_leaves_nothing_behind(tmp_path):
    size, source = 2**31, tmp_path / "sparse.safetensors"
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    source.write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(source, 8 + len(header) + size)
    with pytest.raises(KeyboardInterrupt):
        rc.convert(source, tmp_path / "out.pt", on_progress=lambda _: signal.raise_signal(signal.SIGINT))
    assert os.listdir(tmp_path) == [source.name]
