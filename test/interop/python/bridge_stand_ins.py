"""Lets Megatron-Bridge build, train, save and load its models on CPU. Import it before `megatron.bridge`.

Transformer Engine's modules become torch code with the same parameters, in the same order, and with an extra state.
"""

import megatron_stand_ins  # noqa: F401  (must come first)

# isort: split
import builtins
import sys
from unittest.mock import MagicMock

import torch
from megatron.core.models import backends
from megatron.core.models.gpt import experimental_attention_variant_module_specs, gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import transformer_block
from megatron.core.transformer.enums import AttnMaskType
from torch.nn import functional

UNUSED = (
    "transformer_engine",
    "modelopt",
    "datasets",
    "PIL",
    "diffusers",
    "torchvision",
    "timm",
    "torch.utils.tensorboard",
    "megatron.bridge.diffusion",
    "megatron.energon",
)


class _HasExtraState:
    def get_extra_state(self):
        return None

    def set_extra_state(self, _state):
        pass


def _norm_parameters(config, size, prefix):
    made = {"weight": torch.ones(size)} | ({"bias": torch.zeros(size)} if config.normalization == "LayerNorm" else {})
    made = {prefix + name: torch.nn.Parameter(values.to(config.params_dtype)) for name, values in made.items()}
    for param in made.values():
        param.sequence_parallel = config.sequence_parallel
    return made


def _normed(x, config, weight, bias):
    weight = weight + config.layernorm_zero_centered_gamma
    if config.normalization == "LayerNorm":
        return functional.layer_norm(x, weight.shape, weight, bias, config.layernorm_epsilon)
    return functional.rms_norm(x, weight.shape, weight, config.layernorm_epsilon)


class TENorm(_HasExtraState, torch.nn.Module):
    def __init__(self, config, hidden_size, **_):
        super().__init__()
        self.config = config
        self._parameters.update(_norm_parameters(config, hidden_size, ""))

    def forward(self, x):
        return _normed(x, self.config, self.weight, getattr(self, "bias", None))


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size, *args, **kwargs):
        super().__init__(input_size, *args, **kwargs)
        self._parameters = _norm_parameters(self.config, input_size, "layer_norm_") | self._parameters

    def forward(self, x):
        return super().forward(_normed(x, self.config, self.layer_norm_weight, getattr(self, "layer_norm_bias", None)))


class TEDotProductAttention(_HasExtraState, torch.nn.Module):
    def __init__(self, config, attn_mask_type, **_):
        super().__init__()
        self.config, self.is_causal = config, attn_mask_type == AttnMaskType.causal

    def forward(self, query, key, value, _mask, packed_seq_params=None, **_):
        """Tokens by batch by heads by channels. A packed batch, of one image after another, has no batch axis."""
        qkv, mask, positions = (query, key, value), None, torch.arange(len(query))
        if self.is_causal:
            behind, (window, _) = positions[:, None] - positions, self.config.window_size or (len(query), 0)
            mask = (behind >= 0) & (behind <= window)
        if packed_seq_params:
            image = torch.bucketize(positions, packed_seq_params.cu_seqlens_q, right=True)
            qkv, mask = (tensor[:, None] for tensor in qkv), image[:, None] == image
        qkv = (tensor.permute(1, 2, 0, 3) for tensor in qkv)
        mixed = functional.scaled_dot_product_attention(*qkv, mask, scale=self.config.softmax_scale, enable_gqa=True)
        return mixed.permute(2, 0, 1, 3).flatten(-2)


class _Layers(backends.LocalSpecProvider):
    """Experts are a module each, which `torch_dist` stores as it stores grouped ones."""

    def __init__(self, *_, **__):
        pass

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return TELayerNormColumnParallelLinear

    def layer_norm(self, *_, **__):
        return TENorm

    def core_attention(self):
        return TEDotProductAttention


def _import(name, scope=None, local_scope=None, *args, real=builtins.__import__, **kwargs):
    """At the top of Bridge's modules, a mock stands in for what no job here calls."""
    is_top = scope and scope is local_scope and scope.get("__name__", "").startswith("megatron.bridge")
    if is_top and name.startswith(UNUSED):
        return MagicMock(name=name)
    return real(name, scope, local_scope, *args, **kwargs)


builtins.__import__ = _import
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
for _specs in (gpt_layer_specs, experimental_attention_variant_module_specs):
    _specs.HAVE_TE, _specs.TESpecProvider = True, _Layers
transformer_block.LayerNormImpl = TENorm
vars(sys.modules["megatron.core.extensions.transformer_engine"]).update(
    TENorm=TENorm,
    TELayerNormColumnParallelLinear=TELayerNormColumnParallelLinear,
    TEDotProductAttention=TEDotProductAttention,
    TEColumnParallelLinear=ColumnParallelLinear,
    TERowParallelLinear=RowParallelLinear,
)
