"""A checkpoint-N folder, as transformers' Trainer saves it under ZeRO stage 3, on CPU.

    python deepspeed_trainer_fixture.py CASE_DIR

Expected values come from the live engine.
"""

import json
import os
import shutil
import sys
import tempfile

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from deepspeed_fixtures import describe, gather, join_group

RANKS, STEPS = 2, 2


def worker(rank, store):
    join_group(rank, RANKS, store)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": 3, "reduce_bucket_size": 4096, "stage3_gather_16bit_weights_on_model_save": True}
    arguments = TrainingArguments(
        ".",
        max_steps=STEPS,
        save_steps=STEPS,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        weight_decay=0.1,
        optim="adamw_torch",
        bf16=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        deepspeed={"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero},
    )
    torch.manual_seed(7)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=11,
            hidden_size=8,
            intermediate_size=7,
            num_hidden_layers=1,
            num_attention_heads=2,
            tie_word_embeddings=True,
        )
    )
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(11, (8, 6))]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()

    tensors = {}
    for name, parameter in model.named_parameters():
        tensors[f"model.{name}"] = describe(gather(trainer.deepspeed, parameter, None))
        for key in ("exp_avg", "exp_avg_sq"):
            tensors[f"optimizer.state.{name}.{key}"] = describe(gather(trainer.deepspeed, parameter, key))
    tensors["model.lm_head.weight"] = tensors["model.model.embed_tokens.weight"]
    if rank == 0:
        # DeepSpeed's code, and files that record this machine.
        for name in ("zero_to_fp32.py", "training_args.bin"):
            os.remove(f"checkpoint-{STEPS}/{name}")
        expected = {
            "about": "A Trainer's checkpoint under stage 3: bfloat16 weights in model.safetensors beside the masters.",
            "producer": f"deepspeed {deepspeed.__version__}, torch {torch.__version__}, {RANKS} ranks",
            "path": f"checkpoint-{STEPS}",
            "tensors": tensors,
            "objects": {"global_steps": STEPS},
        }
        with open("expected.json", "w") as file:
            file.write(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(worker, (f"{scratch}/store",), RANKS, start_method="fork")
