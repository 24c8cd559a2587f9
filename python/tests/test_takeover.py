"""FSDP2 jobs go on from other frameworks' checkpoints, with no conversion."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from jobs import on_ranks, sharded

from restitch_checkpoint import Checkpointer

INTEROP = Path(__file__).parents[2] / "test" / "interop"
TOLERANCE = 1e-4

sys.path.append(str(INTEROP / "python"))
import fsdp_resume  # noqa: E402


def framework(script, *requests):
    """Runs functions of a file in test/interop/python, in a process of its own, since these frameworks patch torch."""
    served = subprocess.run(
        [sys.executable, INTEROP / "support" / "serve.py", script],
        input="".join(f"{json.dumps(request)}\n" for request in requests),
        env=os.environ | {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    replies = [json.loads(line) for line in served.stdout.splitlines()]
    assert len(replies) == len(requests) and all("result" in it for it in replies), (replies, served.stderr[-3000:])
    return [reply["result"] for reply in replies]


@pytest.mark.parametrize("family", ["qwen3-moe", "mixtral", "gpt2-tied"])
def test_a_published_model_gives_transformers_logits(fixtures, tmp_path, family):
    folder = fixtures / "hf" / family / "checkpoint"
    published = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()
    tokens = torch.arange(12).view(2, 6)
    wanted = published(tokens).logits

    def main(_):
        model = sharded(transformers.AutoModelForCausalLM.from_config(published.config).eval())
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        assert not torch.allclose(model(tokens).logits, wanted, atol=1e-3)
        with Checkpointer(tmp_path) as checkpointer:
            checkpointer.load(state, source=folder, names="transformers", finetune=True, cast=True)
        torch.testing.assert_close(model(tokens).logits, wanted, atol=1e-6, rtol=0)

    on_ranks(2, main)


def test_a_deepspeed_run_goes_on(tmp_path):
    begin = {"name": "begin_deepspeed", "keywords": {"folder": str(tmp_path / "zero"), "stage": 3, "groups": 2}}
    resume = {"name": "take_over", "keywords": {"source": str(tmp_path / "zero"), "run": str(tmp_path / "run")}}
    wanted, losses = framework(INTEROP / "python" / "zero.py", begin | {"ranks": 2}, resume | {"ranks": 3})
    assert losses == pytest.approx(wanted, abs=TOLERANCE)


def test_a_megatron_run_goes_on(tmp_path):
    flags = """--num-layers 2 --hidden-size 16 --ffn-hidden-size 20 --num-attention-heads 4 --group-query-attention
        --num-query-groups 2 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
        --vocab-size 128 --make-vocab-size-divisible-by 8 --lr-decay-style constant --add-qkv-bias
        --tensor-model-parallel-size 2 --use-distributed-optimizer"""
    wanted, batches = framework(
        INTEROP / "python" / "families_megatron.py",
        {"name": "begin", "keywords": {"folder": str(tmp_path / "megatron"), "flags": flags, "steps": 3}, "ranks": 2},
        {"name": "batches", "keywords": {"count": 6, "vocabulary": 128}},
    )
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(
        **sizes, num_hidden_layers=2, vocab_size=128, rms_norm_eps=1e-5, tie_word_embeddings=True
    )
    fresh = transformers.Qwen2ForCausalLM(config)

    def loss_of(model, rows):
        return torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())

    def main(_):
        model = sharded(fresh, fresh.model.layers)
        optimizer = torch.optim.AdamW(fsdp_resume.decay_groups(model), lr=123.0)
        with Checkpointer(tmp_path / "run") as checkpointer:
            state = {"model": model, "optimizer": optimizer}
            assert checkpointer.load(state, source=tmp_path / "megatron", names="transformers").iteration == 3
        return fsdp_resume.train(model, optimizer, torch.tensor(batches[3:]), loss_of)

    assert on_ranks(3, main)[0] == pytest.approx(wanted, abs=TOLERANCE)
