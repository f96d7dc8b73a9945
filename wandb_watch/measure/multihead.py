"""q, k and v of `nn.MultiheadAttention`, whose projections are parameters that no hook can see."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import pytorch


def projections(module: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """q, k and v as (batch, position, features), computed again from the module's inputs."""
    held = pytorch.parameters_of(module)
    if held.get("in_proj_weight") is not None:
        weights = held["in_proj_weight"].chunk(3)
    else:
        weights = [held.get(f"{letter}_proj_weight") for letter in "qkv"]
    if any(weight is None for weight in weights):  # parametrised: reading it could change its state
        return []
    biases = [None] * 3 if held.get("in_proj_bias") is None else held["in_proj_bias"].chunk(3)
    outputs = [F.linear(x.to(w.dtype), w, b) for x, w, b in zip((query, key, value), weights, biases, strict=True)]
    return [x[None] if x.ndim == 2 else x if module.batch_first else x.transpose(0, 1) for x in outputs]


def attention_arguments(
    module: Any, q: Tensor, k: Tensor, padding: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """q, k and the additive mask, as `scaled_dot_product_attention` would get them."""
    batch, keys = k.shape[:2]
    bias = None if padding is None else _additive(padding).reshape(batch, 1, 1, keys)
    if mask is not None:
        mask = _additive(mask) if mask.ndim == 2 else _additive(mask).reshape(batch, module.num_heads, -1, keys)
        bias = mask if bias is None else bias + mask
    if module.bias_k is not None:
        k = torch.cat([k, module.bias_k.expand(batch, 1, -1).to(k.dtype)], 1)
    if module.add_zero_attn:
        k = F.pad(k, (0, 0, 0, 1))
    if bias is not None:
        bias = F.pad(bias, (0, k.shape[1] - keys))
    q, k = (x.unflatten(-1, (module.num_heads, -1)).transpose(1, 2) for x in (q, k))
    return q, k, bias


def _additive(mask: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros(mask.shape, device=mask.device).masked_fill_(mask, -torch.inf)
