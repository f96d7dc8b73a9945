"""Small measurements that the findings rest on: log Z and expert load."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import kernels
from .batches import Result
from .memory import blocks, single_dtype
from .positions import positions, real_positions, rows_at

_TOKENS = 32  # positions per sequence at which log Z is taken; a vocabulary is wide


def log_z(logits: Tensor, keep: Tensor | None = None) -> Result:
    if keep is not None and logits.ndim == 3:
        indices, used = real_positions(keep[..., 0], _TOKENS)
        logits, keep = rows_at(logits[:, None], indices)[:, 0], used[..., None]
    if keep is not None:
        keep = keep[..., 0].expand(logits.shape[:-1])
        pairs = zip(parts := blocks(logits), keep.split(len(parts[0])), strict=True)
        return [keep.sum(), sum(torch.where(own, x.to(single_dtype(x)).logsumexp(-1), 0).sum() for x, own in pairs)]
    if logits.ndim > 2:
        logits = logits[..., positions(logits.shape[-2], _TOKENS), :]

    def summed(block: Tensor) -> Any:
        if kernels.can_read(block):
            return sum(kernels.softmax(block)[2].ravel().tolist())
        return block.to(single_dtype(block)).logsumexp(-1).sum()

    sums = list(map(summed, blocks(logits) if logits.ndim > 1 else [logits]))
    return [logits.numel() // logits.shape[-1], sum(sums[1:], sums[0])]


def expert_load(scores: Tensor, chosen: Tensor, keep: Tensor | None = None) -> Result:
    tokens = scores.numel() // scores.shape[-1]
    chosen = chosen.reshape(tokens, -1).long()
    weights = torch.ones_like(chosen) if keep is None else keep.reshape(tokens, 1).long().expand_as(chosen)
    counts = chosen.new_zeros(scores.shape[-1]).scatter_add_(0, chosen.flatten(), weights.flatten())
    return [tokens if keep is None else keep.sum(), counts]
