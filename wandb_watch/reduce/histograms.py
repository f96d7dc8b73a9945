"""Histograms of finite values, counted on the device without reading the range first."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..record.events import BINS, Histogram
from .memory import blocks, flat, real
from .parts import Max, Min, Part, Reducer, Sum, Value, wide_dtype

_SHIFT = 19  # keeps a float32's sign, exponent and four bits of mantissa
_FINE = 2 ** (32 - _SHIFT)


def _counted(indices: Tensor, bins: int) -> Tensor:
    ones = torch.ones((), dtype=torch.int64, device=indices.device).expand(len(indices))
    return torch.zeros(bins, dtype=torch.int64, device=indices.device).scatter_add_(0, indices, ones)


def histogram(x: Tensor, whole: bool = False) -> dict[str, Part]:
    """Counts in the final bins if `x` is `whole`; else in fixed logarithmic bins, which merge."""
    values = flat(real(x))
    pieces = blocks(values) if len(values) else ()
    zeros = x.numel() - len(values)  # those that a sparse tensor does not store
    parts: dict[str, Part] = {"zeros": Sum(zeros)}
    if not pieces:
        return parts
    low = torch.stack([p.nan_to_num(np.inf, np.inf, np.inf).amin() for p in pieces]).amin()
    high = torch.stack([p.nan_to_num(-np.inf, -np.inf, -np.inf).amax() for p in pieces]).amax()
    if zeros:
        low, high = low.clamp(max=0), high.clamp(min=0)
    if whole:
        wide = wide_dtype(x.device)
        start, span = low.to(wide), (high.to(wide) - low.to(wide)).clamp(min=torch.finfo(wide).tiny)
        places = (((p.to(wide) - start) / span * BINS).clamp_(0, BINS - 1) + p * 0 for p in pieces)
        counts = (_counted(place.nan_to_num_(BINS).long(), BINS + 1) for place in places)
    else:
        bits = (p.float().contiguous().view(torch.int32) >> _SHIFT for p in pieces)
        counts = (_counted((b & (_FINE - 1)).long(), _FINE) for b in bits)
    return {**parts, "low": Min(low), "high": Max(high), "counts": Sum(sum(counts))}


def _rebinned(fine: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Counts between `edges`, taking the values in each logarithmic bin as evenly spread."""
    finite = 0x7F800000 >> _SHIFT
    bounds = (np.arange(finite + 1, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
    bounds = np.r_[-bounds[:0:-1], bounds].clip(edges[0], edges[-1])
    below = np.r_[0, np.r_[fine[_FINE // 2 :][:finite][::-1], fine[:finite]].cumsum()]
    return np.diff(np.r_[0, np.interp(edges[1:-1], bounds, below).round(), below[-1]])


def _finish(name: str, totals: Mapping[str, Value]) -> dict[str, Histogram]:
    low, high = totals.get("low", np.inf), totals.get("high", -np.inf)
    if low > high:
        return {}
    counts = totals["counts"]
    if low == high:
        total = counts[:BINS].sum() if len(counts) < _FINE else _rebinned(counts, np.array([low, high])).sum()
        counts, high = np.r_[total, np.zeros(BINS - 1)], high + max(abs(high), 1.0)
    elif len(counts) == _FINE:
        counts = _rebinned(counts, np.linspace(low, high, BINS + 1))
    counts = counts[:BINS].copy()
    counts[int(np.clip(-low / (high - low) * BINS, 0, BINS - 1))] += totals["zeros"]
    return {name: Histogram(float(low), float(high), counts)}


HISTOGRAMS = {
    on: Reducer("histogram", histogram, partial(_finish, on), on=on)
    for on in ("activations", "gradients", "parameters")
}
