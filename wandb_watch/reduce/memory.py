"""A tensor's values, arranged so that they can be read without much copying."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

CPU_BLOCK = 2**18
DEVICE_BLOCK = 2**24
_REAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def real(x: Tensor) -> Tensor:
    """The stored values of `x` as real numbers: magnitudes if it is complex, and never densified."""
    if x.dtype in _REAL and x.layout is torch.strided:
        return x
    if x.layout != torch.strided:
        x = x.coalesce().values() if x.is_sparse else x.values()
    if x.is_complex():
        return x.abs()
    return x.float() if x.element_size() == 1 else x


def in_memory_order(x: Tensor) -> Tensor:
    """`x` with its axes sorted, which makes transposed and channels-last tensors contiguous."""
    return x if x.is_contiguous() else x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))


def flat(x: Tensor) -> Tensor:
    """The elements of `x` in memory order."""
    return in_memory_order(x).reshape(-1)


def blocks(x: Tensor) -> Sequence[Tensor]:
    """`x` cut along its first axis into pieces small enough to convert and reuse."""
    limit = CPU_BLOCK if x.is_cpu else DEVICE_BLOCK
    size = x.numel()
    return (x,) if size <= limit else x.split(max(1, limit * len(x) // size))


def batches(tensors: Sequence[Tensor], chosen: Iterable[int]) -> Iterator[tuple[list[int], list[Tensor]]]:
    """The chosen tensors by device and dtype, as multi-tensor kernels need them."""
    groups: dict[Any, list[int]] = {}
    for i in chosen:
        groups.setdefault((tensors[i].device, tensors[i].dtype), []).append(i)
    for indices in groups.values():
        yield indices, [tensors[i] for i in indices]
