"""Experts that share one stacked parameter, each on its own."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batches import Result
from .moments import squares
from .positions import positions

UNITS = 128  # of each expert, evenly spaced


class Stack(NamedTuple):
    experts: int
    each: int  # elements
    start: int  # of this process's part, among the elements of the whole


def squares_by_expert(x: Tensor, stack: Stack, stride: int = 1) -> Any:
    """`x` is this process's part, or every `stride`-th element of it."""
    x = x.reshape(-1)
    ends = (-((stack.start - stack.each * np.arange(stack.experts + 1)) // stride)).clip(0, len(x))
    pieces = x.split(np.diff(ends).tolist())
    found = iter(squares([piece for piece in pieces if len(piece)]))
    values = [next(found) if len(piece) else 0.0 for piece in pieces]
    held = next((value for value in values if isinstance(value, Tensor)), None)
    if held is None:
        return np.array(values)
    zero = torch.zeros_like(held)
    return torch.stack([value if isinstance(value, Tensor) else zero for value in values])


def unit_count(width: int) -> int:
    return len(range(width)[positions(width, UNITS)])


def units_by_expert(x: Tensor, ids: Tensor | int, experts: int) -> Result:
    """Each expert's units' largest values, from (row, unit) values and the expert of each row."""
    x = x[:, positions(x.shape[1], UNITS)].float()
    high = x.new_full((experts + 1, x.shape[1]), -torch.inf)  # the last takes rows for other ranks' experts
    if isinstance(ids, int):
        high[ids] = x.amax(0)
    else:
        high.scatter_reduce_(0, ids.clamp(max=experts)[:, None].expand_as(x), x, "amax")
    return [high[:experts].flatten()]
