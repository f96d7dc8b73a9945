"""What an optimizer step did to a weight, and the state that Adam did it with."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .memory import batches, real
from .moments import norms
from .parts import Max, Part, Piece, Reducer, Squares, Sum, Totals, Value


def strides_within(tensors: Sequence[Tensor], budget: int) -> list[int]:
    """For each tensor, n such that copies of every n-th element fit in `budget` bytes together."""
    sizes = [(x.numel(), x.element_size()) for x in tensors]
    if sum(count * size for count, size in sizes) <= budget:
        return [1] * len(tensors)
    # Small tensors stay whole, and the rest share what is left equally.
    quota, left = 0, budget
    for done, (count, size) in enumerate(sorted(sizes, key=math.prod)):
        quota = left // (len(sizes) - done)
        if count * size > quota:
            break
        left -= count * size
    strides = []
    for count, size in sizes:
        stride = -(-count // max(quota // size, 1)) or 1
        while stride > 1 and math.gcd(stride, count) > 1:  # so that every row and column is visited
            stride += 1
        strides.append(stride)
    return strides


def thinned(x: Tensor, stride: int) -> Tensor:
    return x if stride == 1 else x.reshape(-1)[::stride]


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each, in a few launches on an accelerator."""
    made = [torch.empty_like(x) for x in tensors]
    for indices, batch in batches(tensors, range(len(tensors))):
        torch._foreach_copy_([made[i] for i in indices], batch)
    return made


def drops(old: Sequence[Tensor], new: Sequence[Tensor]) -> Iterator[Tensor]:
    """`old - new` of each pair, in the memory of `old`; for 16-bit tensors in float32, one at a time."""
    for indices, batch in batches(old, [i for i, x in enumerate(old) if x.element_size() > 2]):
        torch._foreach_sub_(batch, [new[i] for i in indices])
    return (x if x.element_size() > 2 else x.float() - y.float() for x, y in zip(old, new, strict=True))


def update_parts(before: Piece, change: Piece, stride: int) -> dict[str, Part]:
    """From the norms of every `stride`-th element of a weight and of its change."""
    return {"before": Squares(before), "change": Squares(change), "stride": Max(stride)}


def _finish_update(totals: Mapping[str, Value]) -> dict[str, Value]:
    return {"update_ratio": (totals["change"] / totals["before"]) ** 0.5} if totals["before"] != 0 else {}


def overall_ratio(totals: Totals) -> float | None:
    """The change of all the weights together over their norm. The worst would be a bias that starts at zero."""
    measured = [fields for slot, fields in totals.items() if slot.reducer == UPDATE.name]
    before, change = (sum(f[name] * f["stride"] for f in measured) for name in ("before", "change"))
    return float(np.sqrt(change / before)) if before != 0 else None


def _lost(change: Tensor, gradient: Tensor) -> dict[str, Part]:
    pushed = gradient != 0
    return {"pushed": Sum(pushed.count_nonzero()), "lost": Sum((pushed & (change == 0)).count_nonzero())}


def _finish_lost(totals: Mapping[str, Value]) -> dict[str, Value]:
    return {"update_lost": 100 * totals["lost"] / totals["pushed"]} if totals["pushed"] else {}


def _adam(second_moment: Tensor, gradient: Tensor, correction: Tensor | float, eps: float) -> dict[str, Part]:
    root = (real(second_moment).float() / correction).sqrt_()
    used = root > 0  # rows of an embedding that never had a gradient say nothing
    (ratio,) = norms([real(gradient) / root.clamp(min=max(eps, 1e-37))])
    return {
        "used": Sum(used.count_nonzero()),
        "below": Sum((used & (root < eps)).count_nonzero()),
        "ratio": Squares(ratio),
    }


def _finish_adam(totals: Mapping[str, Value]) -> dict[str, Value]:
    if not totals["used"]:
        return {}
    return {
        "adam_below_eps": 100 * totals["below"] / totals["used"],
        "adam_grad_ratio": np.sqrt(totals["ratio"] / totals["used"]),
    }


UPDATE = Reducer("update", update_parts, _finish_update, on="updates")
LOST = Reducer("lost", _lost, _finish_lost, on="updates")
ADAM = Reducer("adam", _adam, _finish_adam, on="updates")
