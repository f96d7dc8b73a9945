"""Norms, means and extremes.

Squares are summed in float64: in float32 they overflow near 1e20, vanish near 1e-25 and lose four digits
over 5e7 elements. Without the compiled kernels, the CPU converts a block at a time, which fits its cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._compat import pytorch
from . import kernels
from .batches import Batcher, Result
from .memory import blocks, by_kind, flat, real, single_dtype, wide_dtype

_FEW = 2**12  # elements; below this, one multi-tensor call beats blocks on the CPU too


def moments(x: Tensor, batcher: Batcher, chunk: int = 0, keep: Tensor | None = None) -> Result:
    """Largest magnitude, count, sum of squares and sum; with `chunk`, the squares of each chunk of features too.

    Elements at which `keep` is false are left out.
    """
    counts = []
    if keep is not None:
        x, counts = torch.where(keep, x, 0), [keep.sum() * (x.numel() // keep.numel())]
    if found := kernels.can_read(x) and kernels.chunked_moments(x, chunk) if chunk else kernels.moments(x):
        return type(found)((found[0], float(counts[0]), *found[2:])) if counts else found
    x = real(x)
    return batcher.reduce(_of_stack, [x.reshape(-1, x.shape[-1] // chunk, chunk) if chunk else flat(x), *counts])


def _of_stack(x: Tensor, counts: Tensor | None = None) -> list[Any]:
    """`moments` of (tensor, element) or (tensor, row, chunk, feature) values, in torch operations."""
    rows, chunks = x.flatten(1), []
    count = rows.shape[1] if counts is None else counts
    if x.is_cpu:
        found = []
        for block in blocks(x, 1):
            wide = block.double()
            squares = (wide * wide).sum((1, 3)) if x.ndim > 2 else torch.linalg.vecdot(wide, wide)[:, None]
            found.append((block.flatten(1).abs().amax(1), squares, wide.flatten(1).sum(1)))
        tops, squares, sums = (torch.stack(each) for each in zip(*found, strict=True))
        return [tops.amax(0), count, squares.sum((0, 2)), sums.sum(0), squares.sum(0)][: 4 + (x.ndim > 2)]
    # An accelerator's kernels widen as they read, so nothing is copied.
    if x.ndim > 2:
        chunks.append(vector_norm(x, dim=3, dtype=single_dtype(x)).to(wide_dtype(x.device)).square_().sum(1))
    squares = torch.stack(pytorch.foreach_norm(rows.unbind(), 2, dtype=wide_dtype(x.device))).square_()
    return [vector_norm(rows, math.inf, 1), count, squares, rows.sum(1, dtype=single_dtype(x)), *chunks]


def absmax(x: Tensor, keep: Tensor | None = None) -> Result:
    """Only the first field of `moments`."""
    x = x if keep is None else torch.where(keep, x, 0)
    if found := kernels.moments(x):
        return found[:1]
    x = real(x)
    return [x.abs().amax() if x.is_cpu else vector_norm(x, math.inf)]  # the CPU's infinity norm is slow


def squares(tensors: Sequence[Tensor]) -> list[Any]:
    """The sum of the squares of each tensor, in a few launches on an accelerator."""
    found: list[Any] = [each and each[2] for each in map(kernels.moments, tensors)]
    if all(type(each) is float for each in found):
        return found
    rest = {i: real(x) for i, x in enumerate(tensors) if found[i] is None}
    for i in [i for i, x in rest.items() if x.is_cpu and x.numel() > _FEW]:
        found[i] = torch.stack([(wide := block.double()).dot(wide) for block in blocks(flat(rest.pop(i)))]).sum()
    for indices, batch in by_kind(rest):
        norms = pytorch.foreach_norm(batch, 2, dtype=wide_dtype(batch[0].device))
        for i, value in zip(indices, pytorch.foreach_mul(norms, norms), strict=True):
            found[i] = value
    return found


def named_squares(tensors: Mapping[str, Tensor], readable: Callable[[Tensor], Tensor | None]) -> dict[str, Any]:
    """`squares` of the part of each tensor that is `readable`, if any is."""
    if quick := kernels.squares(list(tensors.values())):  # most steps on a CPU take this short way
        return dict(zip(tensors, quick, strict=True))
    found = {name: own for name, x in tensors.items() if (own := readable(x)) is not None}
    return dict(zip(found, squares(list(found.values())), strict=True))


def sizes(tensors: Sequence[Tensor]) -> list[Result]:
    """The first three fields of `moments` for each tensor, in a few launches on an accelerator."""
    found: list[Any] = [each and each[:3] for each in map(kernels.moments, tensors)]
    rest = {i: real(x) for i, x in enumerate(tensors) if found[i] is None}
    for i in rest:
        found[i] = (0.0, tensors[i].numel(), 0.0)
    for indices, batch in by_kind({i: x for i, x in rest.items() if x.numel()}):
        tops = [absmax(x)[0] for x in batch] if batch[0].is_cpu else pytorch.foreach_norm(batch, math.inf)
        for i, largest, total in zip(indices, tops, squares(batch), strict=True):
            found[i] = [largest, found[i][1], total]
    return found
