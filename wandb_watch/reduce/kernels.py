"""Single-pass reductions of CPU tensors, where the install could compile `_kernels.c`.

Every caller has a way to the same numbers in torch operations, for the tensors that `can_read` refuses.
The memory is reached by address, as `Tensor.numpy()` would stop the user's storage from ever being resized.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .memory import blocks, flat, in_memory_order

try:
    native: Any = importlib.import_module("._kernels", __package__)
except ImportError:
    native = None

_SIZES = {torch.float32: 4, torch.bfloat16: 2, torch.float16: 2}  # of the types that float32 holds exactly


def can_read(x: Tensor) -> bool:
    """Whether the kernels are there, and `x` is plain memory that holds its values."""
    if native is None or not x.is_cpu or type(x) is not Tensor or not (size := _SIZES.get(x.dtype)) or x.is_neg():
        return False
    try:
        address = x.data_ptr()
    except RuntimeError:  # sparse, or a wrapper with no memory of its own
        return False
    return address % size == 0 and address > size * x.storage_offset()  # a freed storage begins at 0


def _is_ready(x: Tensor) -> bool:
    return x.dtype is torch.float32 and x.is_contiguous()


def _ready_blocks(x: Tensor) -> Iterable[Tensor]:
    """`x` itself if the kernels can take it, or else converted a block at a time."""
    return (x,) if _is_ready(x) else (block.float().contiguous() for block in blocks(x))


def moments(x: Tensor) -> tuple[float, float, float]:
    """Sum, sum of squares and largest magnitude."""
    if _is_ready(x) or _is_ready(x := in_memory_order(x)):
        return native.moments(x.data_ptr(), x.numel())
    found = np.array([native.moments(block.data_ptr(), block.numel()) for block in _ready_blocks(flat(x))])
    with np.errstate(invalid="ignore"):
        return float(found[:, 0].sum()), float(found[:, 1].sum()), float(found[:, 2].max())


def number(x: Tensor) -> float | Tensor:
    """The value of a tensor of one element: now if that takes no waiting, or else as a copy on its device."""
    x = x.detach()
    return x.item() if can_read(x) else x.reshape(()).clone()


def chunked_moments(x: Tensor) -> tuple[list[float], list[np.ndarray], list[float]]:
    """Of (row, chunk, feature) values, block by block: the sum, each chunk's squares, and the largest magnitude."""
    found = [native.chunked_moments(block.data_ptr(), *block.shape) for block in _ready_blocks(x)]
    sums, squares, tops = zip(*found, strict=True)
    return list(sums), [np.frombuffer(each) for each in squares], list(tops)


def units(x: Tensor, positive: bool) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Of (row, unit, position) values, block by block: each unit's maximum, and its summed magnitude.

    With `positive`, negative values add nothing to that sum.
    """
    floor = 0.0 if positive else -math.inf
    found = [native.units(block.data_ptr(), *block.shape, floor) for block in _ready_blocks(x)]
    highs = [np.frombuffer(high, np.float32).astype(np.float64) for high, _ in found]
    return highs, [np.frombuffer(mass) for _, mass in found]


def softmax(logits: Tensor) -> np.ndarray:
    """Each row's largest logit, the entropy of its softmax, and its log Z, stacked along a new first axis."""
    logits = logits if _is_ready(logits) else logits.float().contiguous()
    *rows, length = logits.shape
    return np.frombuffer(native.softmax(logits.data_ptr(), math.prod(rows), length)).reshape(3, *rows)


def distance(a: Tensor, b: Tensor) -> float | None:
    """The norm of `a - b`, if the two are float32 and laid out alike."""
    if not (can_read(a) and can_read(b) and a.dtype is b.dtype and a.shape == b.shape):
        return None
    if (_is_ready(a) and _is_ready(b)) or (a.stride() == b.stride() and _is_ready(in_memory_order(a))):
        return native.distance(a.data_ptr(), b.data_ptr(), a.numel())
    return None
