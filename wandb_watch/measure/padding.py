"""Which positions of a pass are padding, and where they lie in each tensor. Nothing here waits for a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..reduce import kernels


def _real_positions(real: Tensor | None, padding: Tensor | None) -> Tensor | None:
    """A mask that would leave nothing to measure hides nothing."""
    if real is None or real.ndim != 2:
        if padding is None or padding.ndim != 2:
            return None
        kept = padding == 0
    elif real.is_floating_point():  # one that is added to the logits is 0 where it keeps
        kept = torch.where(real.amin() < 0, real >= 0, real > 0)
    else:
        kept = real != 0
    return kept | ~kept.any()


class Padding:
    """A mask holds from the module that is given it until another is, so that it also covers a head that follows."""

    def __init__(self) -> None:
        self.masks: list[Tensor] = []  # (batch, position), the latest first
        self.memory: Tensor | None = None  # the encoder's output, in a decoder
        self._time_first = self._decoder_has_none = False

    def follow(self, found: Sequence[Any], time_first: bool, inside_another: bool) -> bool:
        """Take up what a module was given, and say whether it counted. A decoder has positions of its own."""
        real, padding, memory = found
        decodes = memory is not None and self.memory is None
        if not decodes and inside_another:
            return False
        mask = _real_positions(real, padding)
        if mask is None and not decodes:
            return False
        if mask is not None and kernels.native and mask.is_cpu and np.from_dlpack(mask).all():
            mask = None
        self.masks = [*([] if mask is None else [mask]), *(self.masks[:1] if decodes else [])]
        self.memory, self._decoder_has_none = memory, decodes and mask is None
        self._time_first = time_first
        return True

    def is_memory(self, x: Tensor | None) -> bool:
        """Compiled code gives a new object each time, so the memory is compared."""
        return x is not None and self.memory is not None and not x.is_nested and x.is_set_to(self.memory)

    def of_sequences(self, batch: int, length: int, across: bool = False) -> Tensor | None:
        """The mask of that shape. `across` says that the tensor was made from the encoder's output."""
        masks = self.masks[-1:] if across else [] if self._decoder_has_none else self.masks[:1]
        return next((mask for mask in masks if mask.shape == (batch, length)), None)

    def keep(self, x: Tensor, across: bool = False, channels_first: bool = False) -> Tensor | None:
        """True at the real positions, in a shape that broadcasts to that of `x`."""
        if x.ndim == 2:
            own = self.masks[-1 if across else 0]
            fits = own.numel() == len(x) and self.of_sequences(len(own), own.shape[1], across) is own
            return own.reshape(-1, 1).to(x.device) if fits else None
        orders = [(0, 2)] if channels_first else [(1, 0), (0, 1)] if self._time_first else [(0, 1), (0, 2), (1, 0)]
        for batch, time in orders if x.ndim > 2 else ():
            mask = self.of_sequences(x.shape[batch], x.shape[time], across)
            if mask is not None and (time < x.ndim - 1 or channels_first):
                shape = [size if axis in (batch, time) else 1 for axis, size in enumerate(x.shape)]
                return (mask if batch < time else mask.T).reshape(shape).to(x.device)
        return None

    def has_positions(self, x: Tensor) -> bool:
        """Whether `x` might hold padding: it is more than a vector for each sequence."""
        return not self._decoder_has_none and (x.ndim > 2 or (x.ndim == 2 and len(x) != len(self.masks[0])))
