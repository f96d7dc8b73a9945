"""Single-pass reductions of CPU tensors, where the install could compile `_kernels.c`.

Every caller has a way to the same numbers in torch operations, for the tensors that `can_read` refuses.
The memory is reached by address, as `Tensor.numpy()` would stop the user's storage from ever being resized.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterable, Sequence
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
_PLAIN = (Tensor, torch.nn.Parameter)


def _address(x: Tensor, size: int | None) -> int:
    """Where the values of `x` begin, or 0 unless the kernels are there and it is plain memory that holds them."""
    if native is None or not size or type(x) not in _PLAIN or not x.is_cpu or x.is_neg():
        return 0
    try:
        address = x.data_ptr()
    except RuntimeError:  # sparse, or a wrapper with no memory of its own
        return 0
    is_there = address > size * x.storage_offset()  # a freed storage begins at 0
    return address if is_there and address % size == 0 and not x.is_nested else 0


def can_read(x: Tensor) -> bool:
    return _address(x, _SIZES.get(x.dtype)) > 0


def _is_ready(x: Tensor) -> bool:
    return x.dtype is torch.float32 and x.is_contiguous()


def _ready_blocks(x: Tensor) -> Iterable[Tensor]:
    """`x`, converted a block at a time."""
    return (block.float().contiguous() for block in blocks(x))


def moments(x: Tensor) -> tuple[float, ...] | None:
    """Largest magnitude, count, sum of squares and sum; or None, unless `can_read`."""
    size = _SIZES.get(x.dtype)
    if not (address := _address(x, size)):
        return None
    if size == 4 and (x.is_contiguous() or in_memory_order(x).is_contiguous()):
        return native.moments(address, x.numel())
    found = [native.moments(block.data_ptr(), block.numel()) for block in _ready_blocks(flat(x))]
    if len(found) == 1:
        return found[0]
    tops, *others = zip(*found, strict=True)
    return float(np.max(tops)), *map(sum, others)


def squares(tensors: Sequence[Tensor]) -> list[float]:
    """The sum of the squares of each, if all are contiguous float32; else nothing. It runs on every step."""
    found, single = [], torch.float32
    for x in tensors if native is not None else ():
        if not (
            type(x) in _PLAIN and x.dtype is single and x.is_cpu and x.layout is torch.strided and x.is_contiguous()
        ):
            return []
        if (address := x.data_ptr()) <= 4 * x.storage_offset() or address % 4:
            return []
        found.append(native.moments(address, x.numel())[2])
    return found


def number(x: Tensor) -> float | Tensor:
    """The value of a tensor of one element: now if that takes no waiting, or else as a copy on its device."""
    x = x.detach()
    return x.item() if can_read(x) else x.reshape(()).clone()


def _by_block(kernel: Any, x: Tensor, width: int, inner: int, *more: float) -> list[Any]:
    """`kernel` on `x` as (row, `width`, `inner`) values."""
    if _is_ready(x):
        return [kernel(x.data_ptr(), x.numel() // (width * inner), width, inner, *more)]
    return [kernel(block.data_ptr(), *block.shape, *more) for block in _ready_blocks(x.reshape(-1, width, inner))]


def chunked_moments(x: Tensor, chunk: int) -> tuple[float, ...]:
    """`moments`, followed by the sum of squares of each chunk of the last axis."""
    (total, packed, top), *others = _by_block(native.chunked_moments, x, x.shape[-1] // chunk, chunk)
    sums = np.frombuffer(packed)
    for more in others:
        total, sums, top = total + more[0], sums + np.frombuffer(more[1]), float(np.maximum(top, more[2]))
    listed = sums.tolist()
    return top, x.numel(), sum(listed), total, *listed


def units(x: Tensor, width: int, inner: int, positive: bool) -> np.ndarray:
    """Each unit's maximum, and in a second row its summed magnitude. With `positive`, negative values add nothing."""
    packed = _by_block(native.units, x, width, inner, 0.0 if positive else -math.inf)
    found, *others = (np.frombuffer(each).reshape(2, -1) for each in packed)
    for more in others:
        found = np.stack([np.maximum(found[0], more[0]), found[1] + more[1]])
    return found


def softmax(logits: Tensor) -> np.ndarray:
    """Each row's largest logit, the entropy of its softmax, and its log Z, stacked along a new first axis."""
    logits = logits if _is_ready(logits) else logits.float().contiguous()
    *rows, length = logits.shape
    return np.frombuffer(native.softmax(logits.data_ptr(), math.prod(rows), length)).reshape(3, *rows)


def distance(a: Tensor, b: Tensor) -> float | None:
    """The norm of `a - b`, if the two are float32 and laid out alike."""
    if not (a.dtype is b.dtype is torch.float32 and (first := _address(a, 4)) and (second := _address(b, 4))):
        return None
    alike = (a.is_contiguous() and b.is_contiguous()) or (a.stride() == b.stride() and _is_ready(in_memory_order(a)))
    return native.distance(first, second, a.numel()) if alike and a.shape == b.shape else None
