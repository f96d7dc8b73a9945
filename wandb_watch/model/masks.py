"""Finding the padding mask among a module's arguments. torch.compile can trace the finders."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._compat import pytorch
from .roles import per_class

# Gives a mask that is true at real positions, one that is true at padding, and the encoder's output; each or None.
Finder = Callable[[tuple[Any, ...], dict[str, Any]], list[Any]]
_NAMES = (("attention_mask",), ("src_key_padding_mask", "tgt_key_padding_mask"), ("encoder_hidden_states", "memory"))


class _ByName:
    def __init__(self, places: list[tuple[str, int]]) -> None:
        self.places = places

    @pytorch.only_inlined
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        found = []
        for name, position in self.places:
            value = args[position] if 0 <= position < len(args) else kwargs.get(name)
            found.append(value if isinstance(value, Tensor) else None)
        return found


class ByFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @pytorch.only_inlined
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [self.function(*args, **kwargs), None, None]


@per_class
def finder_of(kind: type) -> Finder | None:
    forward = inspect.getattr_static(kind, "forward", None)
    if not inspect.isfunction(forward):
        return None
    own = list(inspect.signature(forward).parameters.values())[1:]
    positions = {p.name: i if p.kind is p.POSITIONAL_OR_KEYWORD else -1 for i, p in enumerate(own)}
    named = [next((name for name in names if name in positions), names[0]) for names in _NAMES]
    return _ByName([(name, positions.get(name, -1)) for name in named]) if positions.keys() & named[:2] else None


def is_time_first(module: nn.Module) -> bool:
    return any(isinstance(each, nn.MultiheadAttention) and not each.batch_first for each in module.modules())
