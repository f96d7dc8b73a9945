"""Norms, means and extremes.

Squares are summed in float64: in float32 they overflow near 1e20, vanish near 1e-25 and lose four digits
over 5e7 elements. Without the compiled kernels, the CPU converts a block at a time, which fits its cache.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import kernels
from .memory import CPU_BLOCK, batches, blocks, flat, real
from .parts import AbsMax, Max, Part, Piece, Reducer, Squares, Sum, Value, wide_dtype
from .splits import Layout

FLOAT16_MAX = 65504.0
_SMALL = 2**12  # below this, one multi-tensor call beats blocks on the CPU too


_scratch = threading.local()


def _widened(block: Tensor) -> Tensor:
    """A CPU block as float64, valid until the next call. Fresh memory would cost more than the sums."""
    size = block.numel()
    if size <= _SMALL or size > CPU_BLOCK or block.dtype == torch.float64:
        return block.double()
    if not hasattr(_scratch, "buffer"):
        with torch.inference_mode(False):
            _scratch.buffer = torch.empty(CPU_BLOCK, dtype=torch.float64, device="cpu")
    return _scratch.buffer[:size].view(block.shape).copy_(block)


def _sums_in_kernels(x: Tensor, chunk: int) -> tuple[Sequence[Piece], ...]:
    """Sums, sums of squares, extremes, and sums of squares per chunk, in one pass."""
    if not chunk:
        total, squares, absmax = kernels.moments(x)
        return (total,), (squares,), (absmax,), ()
    sums, chunks, extremes = kernels.chunked_moments(x.reshape(-1, x.shape[-1] // chunk, chunk))
    return sums, [float(each.sum()) for each in chunks], extremes, chunks


def _sums_in_blocks(x: Tensor, chunk: int) -> tuple[list[Tensor], ...]:
    """The same in torch operations, as the CPU is quickest."""
    sums, squares, chunks = [], [], []
    extremes: list[Tensor] = []
    for block in blocks(x.reshape(-1, x.shape[-1] // chunk, chunk) if chunk else flat(x)):
        extremes += [*block.aminmax()]
        block = _widened(block)
        sums.append(block.sum())
        if chunk:
            chunks.append(torch.linalg.vector_norm(block, dim=2).square_().sum(0))
        squares.append(chunks[-1].sum() if chunk else block.dot(block))
    return sums, squares, extremes, chunks


def _sums_at_once(x: Tensor, chunk: int) -> tuple[list[Tensor], ...]:
    """The same on an accelerator, whose kernels widen as they read: three passes, and no copy."""
    single = torch.promote_types(x.dtype, torch.float32)
    chunks = []
    if chunk:
        rows = torch.linalg.vector_norm(x.reshape(-1, x.shape[-1] // chunk, chunk), dim=2, dtype=single)
        chunks.append(rows.to(wide_dtype(x.device)).square_().sum(0))
    x = flat(x)
    return [x.sum(dtype=single)], [tensor_norms([x])[0].square()], [*x.aminmax()], chunks


def moments(x: Tensor, layout: Layout | None = None) -> dict[str, Part]:
    """Count, sum, sum of squares and largest magnitude; with a layout, the squares of each chunk too."""
    half = x.dtype == torch.float16
    x = real(x)
    chunk = layout.chunk if layout is not None and x.shape[-1] % layout.chunk == 0 else 0
    way = _sums_in_kernels if kernels.can_read(x) else _sums_in_blocks if x.is_cpu else _sums_at_once
    sums, squares, extremes, chunks = way(x, chunk)
    parts = {"count": Sum(x.numel()), "sum": Sum(*sums), "squares": Sum(*squares), "absmax": AbsMax(*extremes)}
    if chunks:
        parts[f"chunks:{x.shape[-1]}"] = Sum(*chunks)
    if half:
        parts["half"] = Max(1.0)
    return parts


def _described(totals: Mapping[str, Value]) -> tuple[Value, ...]:
    squares, count = totals["squares"], totals["count"]
    mean, mean_square = totals["sum"] / count, squares / count
    variance = max(mean_square - mean * mean, 0.0)  # a NaN in first place stays
    return squares**0.5, mean_square**0.5, totals["absmax"], mean, variance**0.5


def describe(totals: Mapping[str, Value]) -> dict[str, Value]:
    """Norm, RMS, largest magnitude, mean and (population) standard deviation, from `moments`."""
    return dict(zip(("norm", "rms", "absmax", "mean", "std"), _described(totals), strict=True))


def _finish_activation(totals: Mapping[str, Value], layout: Layout | None = None) -> dict[str, Value]:
    norm, rms, absmax, mean, std = _described(totals)
    values = {"activ": norm, "activ_rms": rms, "activ_absmax": absmax, "activ_mean": mean, "activ_std": std}
    if "half" in totals:
        values["activ_fp16_range"] = totals["absmax"] / FLOAT16_MAX
    if layout is not None:
        for name, squares in totals.items():
            if name.startswith("chunks:"):
                values.update({f"activ/{part}": norm for part, norm in layout.norms(squares).items()})
    return values


ACTIVATION = Reducer("activ", moments, _finish_activation)


def split_activation(layout: Layout) -> Reducer:
    """`ACTIVATION` with a norm for each part of the output."""
    finish = partial(_finish_activation, layout=layout)
    return Reducer(f"activ {layout}", partial(moments, layout=layout), finish, per_feature=True)


def parts_only(layout: Layout) -> Reducer:
    """Only the norms of the parts, for a projection that happens inside a module."""
    whole = split_activation(layout)

    def finish(totals: Mapping[str, Value]) -> dict[str, Value]:
        return {key: value for key, value in whole.finish(totals).items() if key.startswith("activ/")}

    return Reducer(f"parts {layout}", whole.partial, finish, per_feature=True)


def norms(tensors: Sequence[Tensor]) -> list[Piece]:
    """The L2 norm of each real tensor, in a few launches on an accelerator."""
    return _with_kernels(tensors, lambda x: math.sqrt(kernels.moments(x)[1]), tensor_norms)


def tensor_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`norms`, each as a tensor on its device."""
    found: dict[int, Tensor] = {}
    for i, x in enumerate(tensors):
        if x.is_cpu and x.numel() > _SMALL:
            squares = [(wide := _widened(block)).dot(wide) for block in blocks(flat(x))]
            found[i] = (squares[0] if len(squares) == 1 else torch.stack(squares).sum()).sqrt_()
    for indices, batch in batches(tensors, [i for i in range(len(tensors)) if i not in found]):
        found.update(zip(indices, torch._foreach_norm(batch, 2, dtype=wide_dtype(batch[0].device)), strict=True))
    return [found[i] for i in range(len(tensors))]


def _with_kernels(tensors: Sequence[Tensor], one: Callable[[Tensor], Any], rest: Callable[..., list[Any]]) -> list[Any]:
    """`one(x)` for each tensor that the kernels can read, and one call of `rest` for all the others."""
    found = [one(x) if kernels.can_read(x) else None for x in tensors]
    others = iter(rest([x for x, result in zip(tensors, found, strict=True) if result is None]))
    return [next(others) if result is None else result for result in found]


def _kernel_extent(x: Tensor) -> tuple[Piece, ...]:
    _, squares, absmax = kernels.moments(x)
    return math.sqrt(squares), absmax


def _tensor_extents(tensors: Sequence[Tensor]) -> list[tuple[Piece, ...]]:
    """Each tensor's norm, followed by values among which is its largest magnitude."""
    # The CPU's infinity norm is several times slower than its aminmax.
    extremes: dict[int, Sequence[Any]] = {
        i: x.aminmax() if x.numel() else (0.0,) for i, x in enumerate(tensors) if x.is_cpu or not x.numel()
    }
    for indices, batch in batches(tensors, [i for i in range(len(tensors)) if i not in extremes]):
        extremes.update({i: (top,) for i, top in zip(indices, torch._foreach_norm(batch, np.inf), strict=True)})
    return [(norm, *extremes[i]) for i, norm in enumerate(tensor_norms(tensors))]


def magnitudes(tensors: Sequence[Tensor], counts: Sequence[int]) -> list[dict[str, Part]]:
    """Count, sum of squares and largest magnitude of each real tensor."""
    return [
        {"count": Sum(count), "squares": Squares(extent[0]), "absmax": AbsMax(*extent[1:])}
        for count, extent in zip(counts, _with_kernels(tensors, _kernel_extent, _tensor_extents), strict=True)
    ]


def norm_in(parts: Mapping[str, Part]) -> Piece:
    """The norm that `magnitudes` found."""
    return parts["squares"].pieces[0]


def _magnitude(x: Tensor) -> dict[str, Part]:
    return magnitudes([real(x)], [x.numel()])[0]


def _magnitude_reducer(prefix: str, on: str) -> Reducer:
    norm_key, rms_key, absmax_key = (f"{prefix}_{name}" for name in ("norm", "rms", "absmax"))

    def finish(totals: Mapping[str, Value]) -> dict[str, Value]:
        scale = totals.get("scale", 1.0)
        norm = totals["squares"] ** 0.5 / scale
        return {norm_key: norm, rms_key: norm / totals["count"] ** 0.5, absmax_key: totals["absmax"] / scale}

    return Reducer(prefix, _magnitude, finish, on)


GRADIENT = _magnitude_reducer("grad", "gradients")
WEIGHT = _magnitude_reducer("weight", "parameters")
ACTIVATION_GRADIENT = _magnitude_reducer("activ_grad", "activations")
