"""Reading the autograd graph behind a loss."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor


def nodes(outputs: Sequence[Any]) -> Iterator[Any]:
    """Every node once, those nearest to the outputs first."""
    found = [node for x in outputs if (node := getattr(x, "grad_fn", None)) is not None]
    seen = set(found)
    for node in found:
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                found.append(following)


def leaves(outputs: Sequence[Any]) -> Iterator[Tensor]:
    """The tensors into which a backward pass from `outputs` would accumulate."""
    return (node.variable for node in nodes(outputs) if type(node).__name__ == "AccumulateGrad")
