"""Each unit's extremes and summed magnitude. A unit is a feature or a channel, never a position."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from . import kernels
from .batches import Batcher, Result
from .memory import blocks, real, single_dtype
from .splits import Layout


@dataclass(frozen=True)
class Kind:
    """A family of activation functions.

    A one-sided unit is on when its output exceeds `rest`, the output for an input of 0. A bounded one
    (`reach` > 0) lies within `reach` of `rest`.
    """

    name: str
    rest: float = 0.0
    reach: float = 0.0
    signed: bool = True


RELU = Kind("relu", signed=False)
SOFT = Kind("soft")  # GELU, SiLU and leaky kinds: positive just where their input is
SOFTPLUS = Kind("softplus", rest=math.log(2), signed=False)
TANH = Kind("tanh", reach=1.0)
SIGMOID = Kind("sigmoid", rest=0.5, reach=0.5, signed=False)
GATE = Kind("gate")  # a value on its way into a one-sided activation


def units(batcher: Batcher, x: Tensor, kind: Kind, axis: int = -1, keep: Tensor | None = None) -> Result:
    """The fields of `UNITS`, or of `BOUNDED_UNITS` if `kind` has a reach."""
    if keep is not None and kind.reach:
        x, keep = (each.movedim(axis, -1).flatten(0, -2) for each in (x.to(single_dtype(x)), keep.expand_as(x)))
        high, mass = torch.where(keep, x, -torch.inf).amax(0), torch.where(keep, x.abs(), 0).sum(0)
        lows = (torch.where(keep, each, torch.inf).amin(0) for each in (x, (x - kind.rest).abs()))
        return [keep[:, 0].sum(), high, mass, *lows]
    x = x if keep is None else torch.where(keep, x, 0)  # where a one-sided unit is off
    if axis != -1 and x.stride(axis) == 1:  # channels-last, which would otherwise be copied
        x, axis = x.movedim(axis, -1), -1
    width, *rest = x.shape[axis:]
    if kind.reach or not kernels.can_read(x):
        return batcher.reduce(_of_stack, [real(x).reshape(-1, width, math.prod(rest))], kind)
    return list(kernels.units(x, width, math.prod(rest), positive=kind is GATE))


def gate_units(batcher: Batcher, x: Tensor, layout: Layout, keep: Tensor | None = None) -> Result:
    """`units` of the gate in the output of a fused gated projection."""
    x = x if keep is None else torch.where(keep, x, 0)
    gate, groups = slice(*layout.span("gate")), layout.split.groups
    if kernels.can_read(x):  # reading the other half too is quicker than cutting it off
        return list(kernels.units(x, x.shape[-1], 1, positive=True).reshape(2, groups, -1)[..., gate].reshape(2, -1))
    return units(batcher, gate_of(x, layout), GATE)


def gate_of(x: Tensor, layout: Layout) -> Tensor:
    return x.unflatten(-1, (layout.split.groups, -1))[..., slice(*layout.span("gate"))].flatten(-2)


def _of_stack(x: Tensor, kind: Kind) -> list[Any]:
    """From (tensor, row, unit, position) values."""
    has_positions = x.shape[3] > 1

    def per_unit(op: str, block: Tensor, **how: torch.dtype) -> Tensor:
        # Two single-axis reductions are several times faster on the CPU than one over both axes.
        return getattr(getattr(block, op)(3, **how) if has_positions else block, op)(1, **how)

    high, mass, low, nearest = [], [], [], []
    for block in blocks(x if has_positions else x.squeeze(3), 1):
        high.append(per_unit("amax", block))
        size = block.relu() if kind is GATE else block.abs() if kind.signed else block
        mass.append(per_unit("sum", size, dtype=single_dtype(x)))
        if kind.reach:
            low.append(per_unit("amin", block))
            nearest.append(per_unit("amin", (block.to(single_dtype(x)) - kind.rest).abs_()))
    found = [reduce(torch.maximum, high), reduce(torch.add, mass)]
    if not kind.reach:
        return found
    return [x.shape[1] * x.shape[3], *found, reduce(torch.minimum, low), reduce(torch.minimum, nearest)]
