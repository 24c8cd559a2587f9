"""Real Megatron with latent attention, delta nets, Mamba and multi-token prediction, built from a checkpoint's args.

Attention, routers, experts, mixers, sharding, the optimizer, saving and loading are Megatron's. What runs only on a GPU
comes from megatron_stand_ins.py, under the names and in the order of parameters that Transformer Engine has.
"""

import megatron_job
import megatron_stand_ins as stand_ins
from megatron_judge import loaded, next_losses

# isort: split
import copy
import re

import torch
from megatron.core import mpu
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.training import arguments, get_args


def _layer_spec(config, has_experts, is_linear=False):
    spec = gpt_layer_specs.get_gpt_layer_local_spec(
        config.num_moe_experts if has_experts else None,
        qk_layernorm=config.qk_layernorm,
        normalization="RMSNorm",
        multi_latent_attention=config.multi_latent_attention,
    )
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    mlp = layer.mlp.keywords["submodules"]
    layer.sharded_state_dict_keys_map = {}
    if not has_experts:
        layer.pre_mlp_layernorm, mlp.linear_fc1 = IdentityOp, stand_ins.NormedLinear
    if config.multi_latent_attention:
        attention.core_attention = stand_ins.LatentCore
        attention.linear_q_down_proj = attention.linear_kv_down_proj = stand_ins.WholeLinear
        attention.linear_q_up_proj = attention.linear_kv_up_proj = stand_ins.NormedLinear
        attention.q_layernorm = attention.kv_layernorm = IdentityOp
    elif is_linear:
        parts = GatedDeltaNetSubmodules(stand_ins.NormedLinear, stand_ins.Norm, RowParallelLinear)
        layer.input_layernorm, layer.self_attention = IdentityOp, ModuleSpec(GatedDeltaNet, submodules=parts)
    else:
        layer.input_layernorm, attention.linear_qkv = IdentityOp, stand_ins.NormedLinear
    return spec


def _hybrid_spec(config):
    def without(fields, has_experts):
        spec = _layer_spec(config, has_experts)
        for field in fields:
            setattr(spec.submodules, field, getattr(type(spec.submodules)(), field))
        return spec

    attention, mlp = ("input_layernorm", "self_attention", "self_attn_bda"), ("pre_mlp_layernorm", "mlp", "mlp_bda")
    mixer = ModuleSpec(MambaMixer, submodules=MambaMixerSubmodules(stand_ins.NormedLinear, RowParallelLinear))
    mamba = ModuleSpec(MambaLayer, submodules=MambaLayerSubmodules(mixer=mixer, mamba_bda=get_bias_dropout_add))
    layers = HybridStackSubmodules(
        mamba_layer=mamba,
        attention_layer=without(mlp, False),
        mlp_layer=ModuleSpec(MLPLayer, submodules=without(attention, False).submodules),
        moe_layer=without(attention, True),
    )
    return ModuleSpec(HybridStack, submodules=layers)


def _build_model(pre_process=True, post_process=True, vp_stage=None, **_):
    args = get_args()
    args.load = None  # It has given the args. `loaded` reads the rest, once there is Adam state to load into.
    config = arguments.core_transformer_config_from_args(args)
    config.deterministic_mode = bool(config.linear_attention_freq)  # Megatron's own torch code for the delta rule
    sizes = args.padded_vocab_size, args.max_position_embeddings
    common = {
        "pre_process": pre_process,
        "post_process": post_process,
        "position_embedding_type": args.position_embedding_type,
        "share_embeddings_and_output_weights": not args.untie_embeddings_and_output_weights,
        "vp_stage": vp_stage,
    }
    if args.hybrid_layer_pattern:
        return HybridModel(
            config, _hybrid_spec(config), *sizes, hybrid_layer_pattern=args.hybrid_layer_pattern, **common
        )

    def has(frequency, layer):
        return frequency[layer] if isinstance(frequency, list) else frequency

    specs = [
        _layer_spec(config, args.num_experts and has(args.moe_layer_freq, n), has(args.linear_attention_freq, n))
        for n in range(config.num_layers)
    ]
    first = get_transformer_layer_offset(config, vp_stage)
    block = TransformerBlockSubmodules(specs[first : first + get_num_layers_to_build(config, vp_stage)], stand_ins.Norm)
    if config.mtp_num_layers:
        common["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, copy.copy(specs[-1]), False, vp_stage)
    return GPTModel(config, block, *sizes, rotary_base=args.rotary_base, rotary_percent=args.rotary_percent, **common)


class Shard(megatron_job.Shard):
    """Adds the layers for multi-token prediction, and parameters whose sections of unequal size are each cut."""

    def __init__(self, chunk, local_name, param):
        self.param, self.name = param, local_name
        if match := re.match(r"(decoder|mtp)\.layers\.(\d+)\.(.*)", local_name):
            layer = chunk.get_submodule(f"{match[1]}.layers.{match[2]}")
            inner = getattr(layer, "mtp_model_layer", layer)
            rest = re.sub(
                r"(?<=local_experts\.)\d+", lambda n: str(inner.mlp.local_expert_indices[int(n[0])]), match[3]
            )
            self.name = f"{match[1]}.layers.{layer.layer_number - 1}.{rest}"
        self.axis = param.partition_dim if getattr(param, "tensor_model_parallel", False) else None
        if local_name.endswith("softmax_offset"):  # cut by heads, although the parameter does not say so
            self.axis = 0
        self.sizes = getattr(param, "partition_sizes", None)
        if chunk.config.gated_linear_unit and re.search(r"linear_fc1\.(weight|bias)", local_name):
            self.sizes = [len(param) // 2] * 2
        elif re.search(r"self_attention\.(in_proj|conv1d)\.weight", local_name):
            self.sizes = list(layer.self_attention.in_proj_split_sections)[: 3 if "conv1d" in local_name else 6]
        if "local_experts" in local_name:
            self.rank, self.ranks = mpu.get_expert_tensor_parallel_rank(), mpu.get_expert_tensor_parallel_world_size()
        else:
            self.rank, self.ranks = mpu.get_tensor_model_parallel_rank(), mpu.get_tensor_model_parallel_world_size()
        self.whole_shape = [n * self.ranks if axis == self.axis else n for axis, n in enumerate(param.shape)]

    def cut(self, whole):
        if self.axis is None:
            return whole
        sections = whole.split([n * self.ranks for n in self.sizes], self.axis) if self.sizes else [whole]
        return torch.cat([section.chunk(self.ranks, self.axis)[self.rank] for section in sections], self.axis)


megatron_job._build_model, megatron_job.Shard = _build_model, Shard


def _job(checkpoint, flags, weights_only):
    return loaded(checkpoint, f"{flags} --transformer-impl local --te-names", {}, weights_only)


def _hashes(job):
    return {name: megatron_job.describe(tensor) for name, tensor in job.logical_state().items()}


def logits(checkpoint, flags):
    """A fixed batch of tokens, and its logits."""
    job = _job(checkpoint, flags, weights_only=True)
    for chunk in job.model:
        chunk.eval()
    return {"tokens": megatron_job.batch(-1, job.args.vocab_size)[:, :-1].tolist(), "logits": job.logits().tolist()}


def begin(checkpoint, flags, folder, steps):
    """Trains an import for a step and saves it. Gives the state that was saved, and the losses that follow."""
    job = _job(checkpoint, flags, weights_only=True)
    job.step()
    job.save(folder)
    return {"tensors": _hashes(job), "losses": next_losses(job, steps)}


def resume(checkpoint, flags, steps, zero_moments=False):
    job = _job(checkpoint, flags, weights_only=False)
    tensors = _hashes(job)
    if zero_moments:
        job.zero_moments()
    return {"tensors": tensors, "losses": next_losses(job, steps)}
