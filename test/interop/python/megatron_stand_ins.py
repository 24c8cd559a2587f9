"""Torch code for the parts of Megatron that need a GPU package. Importing it puts them in place."""

import megatron_cpu  # noqa: F401  (must come first)

# isort: split
import copy

import torch
from megatron.core.models import backends
from megatron.core.models.hybrid import hybrid_block
from megatron.core.ssm import mamba_mixer
from megatron.core.ssm.gated_delta_net import common as delta_net
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
)
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch.nn import functional


def _replicated(config, values):
    param = torch.nn.Parameter(values)
    param.sequence_parallel = config.sequence_parallel
    return param


def _rms(x, weight, config):
    return (
        functional.rms_norm(x.float(), x.shape[-1:], eps=config.layernorm_epsilon)
        * (weight.float() + config.layernorm_zero_centered_gamma)
    ).to(x.dtype)


class Norm(torch.nn.Module):
    """Megatron's torch norm refuses zero-centred weights and sequence parallelism."""

    def __init__(self, config, hidden_size, eps=None, **_):
        super().__init__()
        self.config, self.weight = config, _replicated(config, torch.ones(hidden_size))

    def forward(self, x):
        return _rms(x, self.weight, self.config)


class NormedLinear(ColumnParallelLinear):
    """A norm and a linear layer in one module, as Transformer Engine has them."""

    def __init__(self, input_size, *args, **kwargs):
        super().__init__(input_size, *args, **kwargs)
        linear = dict(self._parameters)
        self._parameters.clear()
        self.layer_norm_weight = _replicated(self.config, torch.ones(input_size))
        self._parameters.update(linear)

    def forward(self, x):
        return super().forward(_rms(x, self.layer_norm_weight, self.config))


class WholeLinear(torch.nn.Module):
    """Transformer Engine's latent down-projections are whole on every tensor-parallel rank."""

    def __init__(self, input_size, output_size, *, config, **_):
        super().__init__()
        self.weight = _replicated(config, torch.zeros(output_size, input_size))

    def forward(self, x):
        return functional.linear(x, self.weight), None


class LatentCore(DotProductAttention):
    """Megatron's own core attention does not take the two widths that its latent attention passes."""

    def __init__(self, config, *args, k_channels=None, v_channels=None, **kwargs):
        config = copy.copy(config)
        config.kv_channels, config.num_query_groups = config.v_head_dim, config.num_attention_heads
        super().__init__(config, *args, **kwargs)


class GatedGroupNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, dtype, **_):
        super().__init__()
        self.weight, self.eps, self.group_size = torch.nn.Parameter(torch.ones(size, dtype=dtype)), eps, group_size

    def forward(self, x):
        return (
            functional.rms_norm(
                x.float().unflatten(-1, (-1, self.group_size)), [self.group_size], eps=self.eps
            ).flatten(-2)
            * self.weight
        ).to(x.dtype)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"weight": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )


def mamba_scan(packed, conv_weight, conv_bias, dt_bias, A, D, headdim, ngroups, **_):
    """The Mamba-2 recurrence, one token at a time."""
    heads, inner = len(A), len(A) * headdim
    z, mixed, dt = packed.float().split([inner, len(conv_bias), heads], -1)
    mixed = functional.conv1d(
        functional.pad(mixed.mT, (conv_weight.shape[1] - 1, 0)),
        conv_weight[:, None].float(),
        conv_bias.float(),
        groups=len(conv_bias),
    )
    x, B, C = functional.silu(mixed).mT.split([inner, *[(len(conv_bias) - inner) // 2] * 2], -1)
    B, C = (t.unflatten(-1, (ngroups, -1)).repeat_interleave(heads // ngroups, 2)[..., None, :] for t in (B, C))
    x, dt, state, outputs = x.unflatten(-1, (heads, headdim)), functional.softplus(dt + dt_bias)[..., None, None], 0, []
    for t in range(x.shape[1]):
        state = state * (dt[:, t] * A[:, None, None]).exp() + dt[:, t] * x[:, t, ..., None] * B[:, t]
        outputs.append((state * C[:, t]).sum(-1) + D[:, None] * x[:, t])
    return (torch.stack(outputs, 1).flatten(-2) * functional.silu(z)).to(packed.dtype)


def _l2norm(x, dim=-1, eps=1e-6):
    return x * torch.rsqrt(x.square().sum(dim, keepdim=True) + eps)


backends.LocalSpecProvider.layer_norm = lambda *_, **__: Norm
backends.LocalSpecProvider.column_parallel_layer_norm_linear = lambda _: NormedLinear
hybrid_block.TENorm, multi_latent_attention.TELinear = Norm, WholeLinear
delta_net.HAVE_FLA, delta_net.l2norm = True, _l2norm
mamba_mixer.HAVE_MAMBA_SSM, mamba_mixer.ExtendedRMSNorm = True, GatedGroupNorm
mamba_mixer.mamba_split_conv1d_scan_combined = mamba_scan
