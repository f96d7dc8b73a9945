"""Small measurements that the findings rest on: log Z and expert load."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import kernels
from .attention import positions
from .batches import Result
from .memory import blocks, single_dtype

_TOKENS = 32  # positions per sequence at which log Z is taken; a vocabulary is wide


def log_z(logits: Tensor) -> Result:
    if logits.ndim > 2:
        logits = logits[..., positions(logits.shape[-2], _TOKENS), :]

    def summed(block: Tensor) -> Any:
        if kernels.can_read(block):
            return sum(kernels.softmax(block)[2].ravel().tolist())
        return block.to(single_dtype(block)).logsumexp(-1).sum()

    sums = list(map(summed, blocks(logits) if logits.ndim > 1 else [logits]))
    return [logits.numel() // logits.shape[-1], sum(sums[1:], sums[0])]


def expert_load(scores: Tensor, chosen: Tensor) -> Result:
    chosen = chosen.reshape(-1).long()
    counts = chosen.new_zeros(scores.shape[-1]).scatter_add_(0, chosen, torch.ones_like(chosen))
    return [scores.numel() // scores.shape[-1], counts]
