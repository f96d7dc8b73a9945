"""The logits of some queries of FlexAttention.

Its score and mask functions exist only while torch.compile traces the call, so these few rows are worked out in the
graph. Everything else about them is measured outside it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._compat import pytorch

_QUERIES, _ELEMENTS = 128, 2**25


@pytorch.only_inlined
def _in_blocks(counts: Tensor, indices: Tensor, rows: Tensor, columns: Tensor, count: int) -> Tensor:
    """Whether each pair of a query's block and a key's block is among those listed."""
    counts, indices = counts[:, :, rows], indices[:, :, rows].long()
    listed = (torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]).int()
    dense = listed.new_zeros(*listed.shape[:-1], count)
    return dense.scatter_add(-1, indices.clamp(0, count - 1), listed * (indices < count))[..., columns] > 0


@pytorch.only_inlined
def logits(q: Tensor, k: Tensor, score_mod: Any, block_mask: tuple[Any, ...], scale: float) -> list[Any]:
    """After the score function and before it, both masked; and the queries' positions."""
    batch, heads, length, _ = q.shape
    most = max(min(_QUERIES, _ELEMENTS // (batch * heads * k.shape[2])), 1)
    stride = (length + most - 1) // most
    rows = torch.arange((length - 1) % stride, length, stride, device=q.device)
    b, h, columns = (torch.arange(size, device=q.device) for size in (batch, heads, k.shape[2]))
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        raw = q[:, :, rows].float() @ k.float().repeat_interleave(heads // k.shape[1], 1).mT * scale
        scores, kept = pytorch.flex_functions(score_mod, block_mask[-1], raw, b, h, rows, columns)
        blocks = rows // block_mask[-3], columns // block_mask[-2]
        count = (k.shape[2] + block_mask[-2] - 1) // block_mask[-2]
        kept = kept & _in_blocks(block_mask[2], block_mask[3], blocks[0], blocks[1], count)
        if block_mask[4] is not None:
            kept = kept | _in_blocks(block_mask[4], block_mask[5], blocks[0], blocks[1], count)
        before = None if pytorch.is_plain_score(score_mod) else raw.masked_fill(~kept, -torch.inf)
        return [scores.float().masked_fill(~kept, -torch.inf), before, rows]
