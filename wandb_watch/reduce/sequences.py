"""The two halves of a batch of sequences, for telling early positions from late ones."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from .memory import blocks, real
from .parts import Part, Reducer, Sum, Value, wide_dtype


def _halves(x: Tensor) -> dict[str, Part]:
    """`x` is (batch, sequence, features). Of an odd length, the second half has the middle position."""
    middle, parts = x.shape[1] // 2, dict[str, Part]()
    for side, half in (("l", x[:, :middle]), ("r", x[:, middle:])):
        sums, norms = [], []
        for block in blocks(half):
            block = real(block).to(wide_dtype(x.device))
            sums.append(block.sum())
            norms.append(torch.linalg.vector_norm(block, dim=-1).sum())
        parts[f"mean{side}"], parts[f"mean{side} count"] = Sum(*sums), Sum(half.numel())
        parts[f"norm{side}"], parts[f"norm{side} count"] = Sum(*norms), Sum(half.numel() // half.shape[-1])
    return parts


def _finish(totals: Mapping[str, Value]) -> dict[str, Value]:
    return {name: totals[name] / totals[f"{name} count"] for name in ("meanl", "meanr", "norml", "normr")}


HALVES = Reducer("halves", _halves, _finish)
