"""Dead, dormant and saturated units. A unit is a feature or a channel, never a position."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..record.keys import escape
from . import kernels
from .memory import blocks, real
from .parts import COMBINE, Max, Min, Part, Reducer, Sum, Value
from .splits import Layout

DORMANT = 0.025  # of the layer's mean magnitude (Sokar et al. 2023)
SATURATED = 0.99  # of the distance from the middle of the range to its bound
_OPS = {"high": "max", "mass": "sum", "low": "min", "nearest": "min", "rows": "sum"}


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


def unit_parts(x: Tensor, kind: Kind, axis: int = -1, source: str = "") -> dict[str, Part]:
    """Each unit's extremes and summed magnitude. Units of another width or `source` are kept apart."""
    if axis != -1 and x.stride(axis) == 1:  # channels-last, which would otherwise be copied
        x, axis = x.movedim(axis, -1), -1
    axis %= x.ndim
    width = x.shape[axis]
    inner = math.prod(x.shape[axis + 1 :])
    x = real(x).reshape(-1, width, inner)
    group = f"{width}:{source}"
    if kernels.can_read(x) and not kind.reach:
        high, mass = kernels.units(x, positive=kind is GATE)
        return {f"high:{group}": Max(*high), f"mass:{group}": Sum(*mass)}
    return {f"{name}:{group}": part for name, part in _tensor_parts(x, kind).items()}


def _tensor_parts(x: Tensor, kind: Kind) -> dict[str, Part]:
    """From (row, unit, position) values."""
    has_positions = x.shape[2] > 1

    def per_unit(op: str, block: Tensor, **how: torch.dtype) -> Tensor:
        # Two single-axis reductions are several times faster on the CPU than one over both axes.
        return getattr(getattr(block, op)(2, **how) if has_positions else block, op)(0, **how)

    sum_as = torch.promote_types(x.dtype, torch.float32)
    high, mass, low, nearest = [], [], [], []
    for block in blocks(x if has_positions else x.squeeze(2)):
        high.append(per_unit("amax", block))
        size = block.relu() if kind is GATE else block.abs() if kind.signed else block
        mass.append(per_unit("sum", size, dtype=sum_as))
        if kind.reach:
            low.append(per_unit("amin", block))
            nearest.append(per_unit("amin", (block.to(sum_as) - kind.rest).abs_()))
    parts: dict[str, Part] = {"high": Max(*high), "mass": Sum(*mass)}
    if kind.reach:
        parts.update(low=Min(*low), nearest=Min(*nearest), rows=Sum(len(x) * x.shape[2]))
    return parts


def gate_parts(x: Tensor, layout: Layout) -> dict[str, Part]:
    """`unit_parts` of the gate in the output of a fused gated projection."""
    span = layout.span("gate")
    if span is None:
        return {}
    groups = x.reshape(-1, layout.split.groups, x.shape[-1] // layout.split.groups)
    return unit_parts(groups[..., span[0] : span[1]].flatten(1), GATE)


def _states(totals: Mapping[str, Value], group: str, kind: Kind, threshold: float) -> dict[str, np.ndarray]:
    """For each statistic, 1 for a unit in that state, 0 for one that is not, NaN for a NaN unit."""
    high, mass = totals[f"high:{group}"], totals[f"mass:{group}"]
    states = {"dead_neurons": high <= kind.rest + threshold, "dormant_neurons": mass <= DORMANT * mass.mean()}
    if kind.reach:
        saturated = totals[f"nearest:{group}"] >= SATURATED * kind.reach
        constant = (high - totals[f"low:{group}"] <= threshold) & (totals[f"rows:{group}"] > 1)
        states.update(dead_neurons=constant & ~saturated, saturated_neurons=saturated)
    return {name: np.where(np.isnan(high), np.nan, state) for name, state in states.items()}


def _by_width(totals: Mapping[str, Value]) -> dict[str, Value]:
    """The same totals, with the units that follow different layers taken as one set for each width."""
    merged: dict[str, Value] = {}
    for name, value in totals.items():
        field, width, _ = name.split(":", 2)
        key = f"{field}:{width}:"
        merged[key] = COMBINE[_OPS[field]](merged[key], value) if key in merged else value
    return merged


def _groups(totals: Mapping[str, Value], kind: Kind, threshold: float) -> dict[str, dict[str, np.ndarray]]:
    groups = [name.removeprefix("high:") for name in totals if name.startswith("high:")]
    return {group: _states(totals, group, kind, threshold) for group in groups}


def _finish(totals: Mapping[str, Value], kind: Kind, threshold: float, shared: bool = False) -> dict[str, Value]:
    apart = _groups(totals, kind, threshold)
    states = list((_groups(_by_width(totals), kind, threshold) if shared and len(apart) > 1 else apart).values())
    values = {name: 100 * np.concatenate([each[name] for each in states]).mean() for name in states[0]}
    for group, each in apart.items() if len(apart) > 1 else ():
        if source := group.partition(":")[2]:
            values[f"dead_neurons/{escape(source)}"] = 100 * each["dead_neurons"].mean()
    return values


def units(kind: Kind, threshold: float, shared: bool) -> Reducer:
    """The reducer for one family. Its `partial` takes the tensor, the units' axis and the layer before.

    The calls of a `shared` activation, which is one module, have the same units wherever they are as wide.
    """

    def measure(x: Tensor, axis: int = -1, source: str = "") -> dict[str, Part]:
        return unit_parts(x, kind, axis, source)

    finish = partial(_finish, kind=kind, threshold=threshold, shared=shared)
    return Reducer(f"units {kind.name} {shared}", measure, finish, per_feature=True)


def gate_units(threshold: float) -> Reducer:
    """The reducer for fused gates. Its `partial` takes the tensor and its layout."""
    return Reducer("units gate", gate_parts, partial(_finish, kind=GATE, threshold=threshold), per_feature=True)
