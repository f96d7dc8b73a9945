"""A tensor's values, arranged so that they can be read without much copying."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

CPU_BLOCK = 2**18
DEVICE_BLOCK = 2**24
_REAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def wide_dtype(device: torch.device) -> torch.dtype:
    """The widest float that `device` has."""
    return torch.float32 if device.type == "mps" else torch.float64


def single_dtype(x: Tensor) -> torch.dtype:
    """The dtype of `x`, or float32 if that is wider."""
    return x.dtype if x.element_size() >= 4 else torch.float32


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


def blocks(x: Tensor, axis: int = 0) -> Sequence[Tensor]:
    """`x` cut along `axis` into pieces small enough to convert and reuse."""
    limit = CPU_BLOCK if x.is_cpu else DEVICE_BLOCK
    size = x.numel()
    return (x,) if size <= limit else x.split(max(1, limit * x.shape[axis] // size), axis)


def by_kind(tensors: Mapping[T, Tensor]) -> Iterator[tuple[list[T], list[Tensor]]]:
    """The keys and the tensors, by device and dtype, as multi-tensor kernels need them."""
    groups: dict[Any, list[T]] = {}
    for key, x in tensors.items():
        groups.setdefault((x.device, x.dtype), []).append(key)
    for keys in groups.values():
        yield keys, [tensors[key] for key in keys]
