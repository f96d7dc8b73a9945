"""Choosing a few positions of each sequence, so that padding does not change which."""

from __future__ import annotations

import torch
from torch import Tensor


def positions(length: int, most: int) -> slice:
    """Up to `most` evenly spaced positions, ending with the last."""
    stride = -(-length // most)
    return slice((length - 1) % stride, None, stride)


def real_positions(mask: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The `positions` of each sequence as it would be without padding, and which of the indices are used."""
    counts = mask.sum(1, keepdim=True)
    ranks = counts - 1 - torch.arange(min(most, mask.shape[1]), device=mask.device) * ((counts + most - 1) // most)
    return (~mask).to(torch.uint8).argsort(dim=1, stable=True).gather(1, ranks.clamp(min=0)), ranks >= 0


def rows_at(x: Tensor, indices: Tensor) -> Tensor:
    """From (batch, head, position, feature) values, the positions that (batch, n) `indices` give."""
    return x.gather(2, indices[:, None, :, None].expand(-1, x.shape[1], -1, x.shape[3]))
