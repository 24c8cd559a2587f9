"""Torch code for the parts of torchtitan that need a GPU or a newer torch. Importing it puts them in place."""

import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from torch.distributed import pipelining
from torch.nn.functional import scaled_dot_product_attention

# torchtitan imports these, and uses them only in a pipeline.
pipelining.PipelineStageInfo = pipelining.analyze_pipeline_activation_liveness = object

from torchtitan.models.common.attention import VarlenAttentionMetadata, VarlenInnerAttention  # noqa: E402


def _causal_attention(
    _module: torch.nn.Module,
    *qkv: torch.Tensor,
    attention_metadata: VarlenAttentionMetadata,
    scale: float | None = None,
    **_: object,
) -> torch.Tensor:
    """Over documents of one length, which are packed as tokens by heads by channels."""
    by_document = (tensor.unflatten(0, (-1, attention_metadata.max_q)).transpose(1, 2) for tensor in qkv)
    mixed = scaled_dot_product_attention(*by_document, is_causal=True, scale=scale, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(0, 1)


def _grouped_product(rows: torch.Tensor, matrices: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Each row times the matrix of the group that it is in. `offs` has the end of each group."""
    groups = torch.bucketize(torch.arange(len(rows)), offs[:-1], right=True)
    return torch.einsum("ri,rio->ro", rows, matrices[groups])


VarlenInnerAttention.forward = _causal_attention
torch._grouped_mm = _grouped_product
# The experts round to bfloat16 for their kernel, which would hide small errors.
torch.Tensor.bfloat16 = torch.Tensor.float
