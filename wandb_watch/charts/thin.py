"""Long series made short enough to draw, without losing a spike, a dip or a value that is not finite."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..record.events import Histogram, Sample

FINITE, NAN, INFINITE = 1, 2, 4  # what a span holds, as bits; none is a gap
_LARGEST = float(np.finfo(np.float32).max)


def spans(count: int, limit: int) -> np.ndarray:
    """Where each of at most `limit` spans of nearly equal length begins, among `count` points."""
    return np.arange(min(count, limit)) * count // max(min(count, limit), 1)


def axis(steps: Sequence[float] | np.ndarray, starts: np.ndarray) -> dict[str, Any]:
    """The first and last step of each span."""
    steps = np.asarray(steps)
    return {"first": np.minimum.reduceat(steps, starts), "last": np.maximum.reduceat(steps, starts)}


def _packed(array: np.ndarray, dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def thin(values: np.ndarray, measured: np.ndarray, starts: np.ndarray) -> list[dict[str, str]]:
    """For each column: the least and the greatest finite value of each span, and what the span holds."""
    finite = np.isfinite(values) & measured
    bits = (finite * FINITE + (np.isnan(values) & measured) * NAN + np.isinf(values) * INFINITE).astype(np.uint8)
    holds = np.bitwise_or.reduceat(bits, starts)
    values = np.where(finite, values, np.nan).clip(-_LARGEST, _LARGEST)
    ends = {"low": np.fmin.reduceat(values, starts)}
    if len(starts) < len(values):
        ends["high"] = np.fmax.reduceat(values, starts)
    return [
        {"holds": _packed(holds[:, i], "u1"), **{name: _packed(end[:, i], "<f4") for name, end in ends.items()}}
        for i in range(values.shape[1])
    ]


def thin_histograms(samples: Sequence[Sample], key: str, limit: int) -> dict[str, Any]:
    """The widest histogram of each span. Counts become shades from 0 to 255, and no count rounds to 0."""
    found = [(sample.step, sample.histograms[key]) for sample in samples if key in sample.histograms]
    edges = [*spans(len(found), limit), len(found)]
    kept = [max(found[a:b], key=lambda each: each[1].high - each[1].low) for a, b in pairwise(edges)]
    return {
        "steps": [step for step, _ in kept],
        "ranges": [[float(f"{end:.5g}") for end in (histogram.low, histogram.high)] for _, histogram in kept],
        "thinned": len(kept) < len(found),
        "shades": _packed(np.concatenate([_shades(histogram) for _, histogram in kept]), "u1"),
    }


def _shades(histogram: Histogram) -> np.ndarray:
    return np.ceil(255 * np.sqrt(histogram.counts / max(histogram.counts.max(), 1)))
