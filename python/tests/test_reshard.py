import pytest
import torch
import transformers
from jobs import on_ranks, sharded, whole
from safetensors.torch import load_file

from restitch_checkpoint import RestitchError, Shard, plan_reshard

FUSE = [
    {"concat": [f"*.{part}_proj.weight" for part in "qkv"], "to": "*.qkv_proj.weight", "groups": 2},
    {"concat": ["*.gate_proj.weight", "*.up_proj.weight"], "to": "*.gate_up_proj.weight", "groups": 2},
    {"pad": "lm_head.weight", "multiple": 64},
]


def test_a_trainer_fills_a_tensor_parallel_server_again_and_again(fixtures):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(fixtures / "hf/llama-gqa/checkpoint", dtype="float32")

    def served(model, rank):
        """As an inference server cuts them."""
        full = {name: whole(it).bfloat16() for name, it in model.state_dict().items()}
        head = full["lm_head.weight"]
        full["lm_head.weight"] = torch.nn.functional.pad(head, (0, 0, 0, -len(head) % 64))
        shards = {}
        for name, tensor in full.items():
            if "norm" in name or "embed" in name:
                shards[name] = Shard(tensor, tensor.shape, [0] * tensor.ndim)
            elif "o_proj" in name or "down_proj" in name:
                own = tensor.chunk(2, 1)[rank]
                shards[name] = Shard(own, tensor.shape, (0, rank * own.shape[1]))
            elif not any(part in name for part in ("k_proj", "v_proj", "up_proj")):
                first, parts = ("q_proj", "qkv") if "q_proj" in name else ("gate_proj", ["gate", "up"])
                names = dict.fromkeys(name.replace(first, f"{part}_proj") for part in parts)
                own = torch.cat([full[each].chunk(2)[rank] for each in names])
                fused = name.replace("q_proj", "qkv_proj").replace("gate_proj", "gate_up_proj")
                shards[fused] = Shard(own, (2 * len(own), own.shape[1]), (rank * len(own), 0))
        return shards

    def main(rank):
        model = sharded(loaded, loaded.model.layers)
        target = {
            name: Shard(torch.ones_like(it.tensor), it.shape, it.offset) for name, it in served(model, rank).items()
        }
        with pytest.raises(RestitchError, match="no rank's source has it"):
            plan_reshard(model, target, cast=True)
        plan = plan_reshard(model, target, rules=FUSE, cast=True, memory=1024)
        assert plan.batches > 3
        for _ in range(2):
            plan.run()
            for name, wanted in served(model, rank).items():
                assert torch.equal(target[name].tensor, wanted.tensor), name
            for parameter in model.parameters():
                parameter.data.mul_(3)

    on_ranks(2, main)


def test_fused_experts_get_their_published_names_on_one_rank(fixtures):
    folder = fixtures / "hf/qwen3-moe/checkpoint"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    published = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}

    def main(rank):
        target = {name: torch.zeros_like(tensor) for name, tensor in published.items()} if rank == 1 else {}
        plan_reshard(sharded(loaded), target, names="hf", config=folder).run()
        assert all(torch.equal(tensor, published[name]) for name, tensor in target.items())

    on_ranks(2, main)


def test_what_would_go_wrong_is_refused_on_every_rank():
    def main(rank):
        source = {"w": Shard(torch.full((1, 2), 1e6 * rank), (2, 2), (rank, 0))}
        with pytest.raises(RestitchError, match="too large for torch.float16"):
            plan_reshard(source, {"w": torch.zeros(2, 2).half()}, cast=True).run()
        with pytest.raises(RestitchError, match="share memory"):
            plan_reshard(source, {"w": Shard(source["w"].tensor, (2, 2), (1 - rank, 0))})

    on_ranks(2, main)
