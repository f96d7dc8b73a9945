"""Small statistics that the findings rest on: inputs, block gain, log Z and expert load."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from . import kernels
from .attention import positions
from .memory import blocks, flat, real
from .parts import AbsMax, Part, Piece, Reducer, Sum, Value

_TOKENS = 32  # positions per sequence at which log Z is taken; a vocabulary is wide


def _input(x: Tensor) -> dict[str, Part]:
    x = real(x)
    return {"absmax": AbsMax(kernels.moments(x)[2]) if kernels.can_read(x) else AbsMax(*flat(x).aminmax())}


def input_parts(measured: Mapping[str, Part]) -> dict[str, Part]:
    """From parts with an `absmax`. Values that are on the host, and finite, leave nothing to report."""
    absmax = measured["absmax"]
    return {} if all(type(top) is float and top < math.inf for top in absmax.pieces) else {"absmax": absmax}


def _finish_input(totals: Mapping[str, Value]) -> dict[str, Value]:
    return {} if math.isfinite(totals["absmax"]) else {"input_nonfinite": 1.0}


def gain_parts(given: Mapping[str, Part], returned: Mapping[str, Part]) -> dict[str, Part]:
    """From the `moments` of a block's input and output."""
    if not returned:  # measuring it failed
        return {}
    sides = {"in": given, "out": returned}
    return {f"{side} {name}": parts[name] for side, parts in sides.items() for name in ("squares", "count")}


def _finish_gain(totals: Mapping[str, Value]) -> dict[str, Value]:
    given, returned = (totals[f"{side} squares"] / totals[f"{side} count"] for side in ("in", "out"))
    return {"block_gain": (returned / given) ** 0.5} if given != 0 else {}


def _log_z(logits: Tensor) -> dict[str, Part]:
    if logits.ndim > 2:
        logits = logits[..., positions(logits.shape[-2], _TOKENS), :]
    wide = torch.promote_types(logits.dtype, torch.float32)

    def summed(block: Tensor) -> Piece:
        if kernels.can_read(block):
            return sum(kernels.softmax(block)[2].ravel().tolist())
        return block.to(wide).logsumexp(-1).sum()

    rows = map(summed, blocks(logits) if logits.ndim > 1 else [logits])
    return {"sum": Sum(*rows), "rows": Sum(logits.numel() // logits.shape[-1])}


def _load(scores: Tensor, chosen: Tensor) -> dict[str, Part]:
    chosen = chosen.reshape(-1).long()
    counts = chosen.new_zeros(scores.shape[-1]).scatter_add_(0, chosen, torch.ones_like(chosen))
    return {"counts": Sum(counts), "tokens": Sum(scores.numel() // scores.shape[-1])}


def _finish_load(totals: Mapping[str, Value]) -> dict[str, Value]:
    counts = totals["counts"]
    shares = {f"expert_load/{expert}": 100 * count / totals["tokens"] for expert, count in enumerate(counts)}
    return {**shares, "expert_imbalance": counts.max() / counts.mean() - 1}


INPUT = Reducer("input", _input, _finish_input)
GAIN = Reducer("gain", gain_parts, _finish_gain)
LOG_Z = Reducer("log_z", _log_z, lambda totals: totals["sum"] / totals["rows"])
EXPERT_LOAD = Reducer("experts", _load, _finish_load)
