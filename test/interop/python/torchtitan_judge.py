"""Real torchtitan as the judge of a checkpoint: its models, optimizers, schedulers and checkpoint manager.

torchtitan has models only in fixed sizes, so these are built by its own functions from a Hugging Face config.
"""

import torchtitan_stand_ins  # noqa: F401  (must come first)

# isort: split
import tempfile
from typing import Any

import torch
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm, Sigmoid
from torchtitan.models.common.attention import VarlenAttentionMetadata
from torchtitan.models.deepseek_v3 import flavors as deepseek
from torchtitan.models.llama3 import flavors as llama
from torchtitan.models.qwen3 import flavors as qwen

import fsdp_resume

Json = dict[str, Any]
Tokens = list[list[int]]


def _layers(config: Json) -> tuple[type, Json]:
    """The model's class, and the fields of its config that hold layers."""
    common = {"n_layers": config["num_hidden_layers"], "dim": config["hidden_size"], "attn_backend": "varlen"}
    common |= {"n_heads": config["num_attention_heads"], "enable_sp": False}
    rope = {"theta": config["rope_parameters"]["rope_theta"], "max_context_length": config["max_position_embeddings"]}
    if config["model_type"] == "deepseek_v3":
        latent = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        layers = deepseek._build_dsv3_layers(
            **common,
            **{name: config[name] or 0 for name in latent},
            rope=ComplexRoPE.Config(dim=config["qk_rope_head_dim"], **rope),
            mscale=1.0,
            n_dense_layers=config["first_k_dense_replace"],
            dense_hidden_dim=config["intermediate_size"],
            moe_hidden_dim=config["moe_intermediate_size"],
            num_experts=config["n_routed_experts"],
            num_shared_experts=config["n_shared_experts"],
            router_top_k=config["num_experts_per_tok"],
            router_score_func=Sigmoid.Config(),
            router_route_norm=True,
            router_route_scale=config["routed_scaling_factor"],
            router_num_expert_groups=config["n_group"],
            router_num_limited_groups=config["topk_group"],
            enable_ep=False,
        )
        predictors = {"dim": config["hidden_size"], "num_mtp_layers": config["num_nextn_predict_layers"]}
        mtp_layers = deepseek._build_mtp_layers(layers[-1], **predictors, enable_sp=False)
        return deepseek.DeepSeekV3Model, {"layers": layers, "mtp_layers": mtp_layers}

    common["n_kv_heads"], rope["dim"] = config["num_key_value_heads"], config["head_dim"]
    dense = {"hidden_dim": config["intermediate_size"]}
    if config["model_type"] == "llama":
        layers = llama._build_llama3_layers(**common, **dense, rope=ComplexRoPE.Config(**rope))
        return llama.Llama3Model, {"layers": layers}
    common |= {"head_dim": config["head_dim"], "rope": CosSinRoPE.Config(**rope)}
    if config["model_type"] == "qwen3":
        return qwen.Qwen3Model, {"layers": qwen._build_qwen3_layers(**common, **dense)}
    experts = {"num_experts": config["num_experts"], "top_k": config["num_experts_per_tok"], "enable_ep": False}
    layers = qwen._build_qwen3_moe_layers(**common, **experts, moe_hidden_dim=config["moe_intermediate_size"])
    return qwen.Qwen3Model, {"layers": layers}


class Progress:
    """Stands for the trainer, which saves these two counters."""

    def __init__(self) -> None:
        self.counters = {"step": 0, "ntokens_seen": 0}

    def state_dict(self) -> Json:
        return self.counters

    def load_state_dict(self, counters: Json) -> None:
        self.counters = counters


class Job:
    """Under FSDP2, from random weights. Its rate is constant, and its other settings are torchtitan's defaults."""

    def __init__(self, config: Json, rate: float = 1.0, **checkpointer: object) -> None:
        model, layers = _layers(config)
        hidden, vocabulary = config["hidden_size"], config["vocab_size"]
        self.model = model.Config(
            **layers,
            dim=hidden,
            vocab_size=vocabulary,
            max_context_length=config["max_position_embeddings"],
            enable_weight_tying=config.get("tie_word_embeddings", False),
            tok_embeddings=Embedding.Config(num_embeddings=vocabulary, embedding_dim=hidden),
            norm=RMSNorm.Config(normalized_shape=hidden, eps=config["rms_norm_eps"]),
            lm_head=Linear.Config(in_features=hidden, out_features=vocabulary),
        ).build()
        torch.manual_seed(2)
        for name, parameter in self.model.named_parameters():
            torch.nn.init.normal_(parameter, float("norm" in name), 0.3)
        fsdp_resume.shard(self.model).eval()  # or routers would add a balancing loss, which the other runs lack

        groups = [AdamW.Config(pattern="norm", lr=rate, weight_decay=0.0), AdamW.Config(pattern=".*", lr=rate)]
        self.optimizers = OptimizersContainer.Config(optimizers=groups).build(model_parts=[self.model])
        constant = LRSchedulersContainer.Config(warmup_steps=0, min_lr_factor=1.0)
        self.schedulers = constant.build(optimizers=self.optimizers, training_steps=100)
        self.progress = Progress()
        self.checkpointer = CheckpointManager.Config(interval=1, keep_latest_k=0, **checkpointer).build(
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=None,
            extra_states={"train_state": self.progress},
            sd_adapter=None,
        )

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        count, length = rows.shape
        starts = torch.arange(count + 1) * length
        documents = VarlenAttentionMetadata(starts, starts, length, length)
        metadata = {type(layer.attention.inner_attention): documents for layer in self.model.layers.values()}
        return self.model(rows.flatten(), torch.arange(length).repeat(count), metadata)

    def train(self, batches: list[Tokens]) -> list[float]:
        def loss(_: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(self.logits(rows[:, :-1]), rows[:, 1:].flatten())

        losses = []
        for batch in torch.tensor(batches):
            losses += fsdp_resume.train(self.model, self.optimizers, [batch], loss)
            self.schedulers.step()
            self.progress.counters["step"] += 1
        return losses


def _with_weights(weights: str, config: Json) -> Job:
    with tempfile.TemporaryDirectory() as empty:
        job = Job(config, folder=empty, initial_load_path=weights)
        assert job.checkpointer.load()
    return job


@torch.no_grad()
def logits(weights: str, config: Json, tokens: Tokens) -> list[float]:
    return _with_weights(weights, config).logits(torch.tensor(tokens)).flatten().tolist()


def save_again(weights: str, config: Json, folder: str) -> None:
    """Loads weights, and saves them as torchtitan does at the end of a run."""
    checkpointer = _with_weights(weights, config).checkpointer
    checkpointer.folder = folder
    checkpointer.save(1, last_step=True)


def begin(folder: str, config: Json, rate: float, before: list[Tokens], after: list[Tokens]) -> list[float]:
    """Trains on `before`, saves, and returns the losses with which the run goes on over `after`."""
    job = Job(config, rate, folder=folder)
    job.train(before)
    job.checkpointer.save(len(before))
    return job.train(after)


def resume(folder: str, config: Json, rate: float, batches: list[Tokens], zero_moments: bool = False) -> Json:
    """Loads the latest step in `folder`. Gives its number, and the losses over `batches`."""
    job = Job(config, rate, folder=folder)
    assert job.checkpointer.load()
    if zero_moments:
        for name, value in job.optimizers.state_dict().items():
            if "exp_avg" in name:
                value.zero_()
    return {"step": job.progress.counters["step"], "losses": job.train(batches)}
