"""Partial results. They merge the same way across calls, micro-batches and ranks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

Piece = Tensor | np.ndarray | float  # the last two are on the host already
Value = Any  # on the host: a float64 scalar or a one-dimensional array

_MAX_PIECES = 64


def wide_dtype(device: torch.device) -> torch.dtype:
    """The widest float that `device` has."""
    return torch.float32 if device.type == "mps" else torch.float64


class Part:
    """Pieces of one quantity, still on their device. They are combined element by element."""

    __slots__ = ("pieces",)
    op: ClassVar[str]

    def __init__(self, *pieces: Piece) -> None:
        self.pieces = pieces

    def __add__(self, other: Part) -> Part:
        pieces = self.pieces + other.pieces
        return type(self)(*(pieces if len(pieces) <= _MAX_PIECES else self._compact(pieces)))

    def total(self, values: list[Value]) -> Value:
        """Combine the pieces' values, once they are on the host."""
        return values[0] if len(values) == 1 else functools.reduce(COMBINE[self.op], values)

    def _fold_numbers(self, numbers: list[Value]) -> Piece:
        with np.errstate(all="ignore"):
            return self.total(numbers)

    def _fold(self, stacked: Tensor) -> Tensor:
        return {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[self.op](stacked, 0)  # type: ignore[operator]

    def _compact(self, pieces: tuple[Piece, ...]) -> list[Piece]:
        """Fewer pieces with the same total, so that memory does not grow with the number of calls."""
        tensors: dict[torch.device, list[Tensor]] = {}
        for piece in pieces:
            if isinstance(piece, Tensor):
                tensors.setdefault(piece.device, []).append(piece.to(wide_dtype(piece.device)))
        numbers = [piece for piece in pieces if not isinstance(piece, Tensor)]
        folded: list[Piece] = [self._fold(torch.stack(group)) for group in tensors.values()]
        return [*folded, self._fold_numbers(numbers)] if numbers else folded


class Sum(Part):
    """A number or a vector that adds up."""

    __slots__ = ()
    op = "sum"


class Max(Part):
    """A number or a vector of which the largest value counts."""

    __slots__ = ()
    op = "max"


class Min(Part):
    """A number or a vector of which the smallest value counts."""

    __slots__ = ()
    op = "min"


class Squares(Sum):
    """Norms, which arrive as their sum of squares. It saves a kernel launch per tensor."""

    __slots__ = ()

    def total(self, values: list[Value]) -> Value:
        return values[0] * values[0] if len(values) == 1 else sum(value * value for value in values)

    def _fold_numbers(self, numbers: list[Value]) -> Piece:
        return math.sqrt(self.total(numbers))

    def _fold(self, stacked: Tensor) -> Tensor:
        return torch.linalg.vector_norm(stacked, dim=0)


class AbsMax(Max):
    """Numbers of either sign, which arrive as the largest magnitude."""

    __slots__ = ()

    def total(self, values: list[Value]) -> Value:
        top = abs(values[0])
        for value in map(abs, values[1:]):
            if value > top or value != value:  # NaN is the largest
                top = value
        return top

    def _fold(self, stacked: Tensor) -> Tensor:
        return stacked.abs().amax(0)


COMBINE: dict[str, Callable[[Value, Value], Value]] = {"sum": operator.add, "max": np.maximum, "min": np.minimum}
FAILED = "!failed"  # a field that marks a statistic as incomplete, so that it is dropped
TARGETS = ("activations", "gradients", "parameters", "updates")


@dataclass(frozen=True)
class Reducer:
    """A statistic, in two halves.

    `partial(tensor)` runs on the device and returns named `Sum`, `Max` and `Min` parts. It must not change
    the tensor or read a value from it. `finish(totals)` runs on the host, on the parts merged over the
    whole batch. It returns the value of `name/SITE`, or a mapping from `statistic[/part]` to values.
    `on` is the kind of tensor: "activations", "gradients", "parameters" or "updates".
    """

    name: str
    partial: Callable[..., Mapping[str, Part]]
    finish: Callable[[Mapping[str, Value]], Any]
    on: str = "activations"
    per_feature: bool = False  # its vectors run along the features, which tensor parallelism divides


class Slot(NamedTuple):
    """One reducer at one site."""

    on: str
    reducer: str
    site: str


Totals = dict[Slot, dict[str, Value]]  # the parts, on the host


class Partials(dict[Slot, Mapping[str, Part]]):
    """Parts by slot, in the order in which the slots were first measured."""

    def add(self, slot: Slot, parts: Mapping[str, Part]) -> None:
        held = self.get(slot)
        if held is not None:  # a new mapping, since several slots may share the old one
            parts = {**held, **{name: held[name] + part if name in held else part for name, part in parts.items()}}
        self[slot] = parts

    def merge(self, other: Partials) -> None:
        if self.keys().isdisjoint(other):
            self.update(other)
            return
        for slot, parts in other.items():
            self.add(slot, parts)

    def fill_from(self, other: Partials) -> None:
        """Take the slots of `other` at sites where this has none."""
        sites = {slot.site for slot in self}
        self.update({slot: parts for slot, parts in other.items() if slot.site not in sites})
