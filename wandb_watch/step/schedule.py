"""Which steps are sampled: every `log_freq`-th, one more soon after trouble, and any that the user asks for."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..record.events import Step

_LEAST_GAP = 20  # steps between extra samples of one cause, or a quarter of log_freq if that is more


class Schedule:
    def __init__(self, log_freq: int, is_spike: Callable[[float], bool]) -> None:
        self.extra = False  # the next step is sampled, whatever its number
        self._log_freq = log_freq
        self._is_spike = is_spike
        self._gap = max(_LEAST_GAP, log_freq // 4)
        self._judged = 0
        self._last_extra: dict[str, int] = {}
        self._finite = True

    def is_due(self, step: int) -> bool:
        return step % self._log_freq == 0

    def wants(self, step: int) -> bool:
        return self.extra or self.is_due(step)

    def jump(self, start: int, end: int) -> None:
        """The count goes from `start` to `end` with no step between. The next stands in for a due one among them."""
        self.extra |= start + -start % self._log_freq < end

    def judge(self, step: Step, sampled: bool) -> bool:
        """Whether the step is a spike, or the first with a non-finite gradient. That asks for a sample."""
        self._judged += 1
        was_finite, self._finite = self._finite, math.isfinite(step.grad_norm)
        if not (self._is_spike(step.grad_norm) if self._finite else was_finite):
            return False
        cause = "spike" if self._finite else "non-finite"
        early = cause == "spike" and self._judged <= _LEAST_GAP  # the first steps add no samples
        if not (sampled or early) and self._judged - self._last_extra.get(cause, -self._gap) >= self._gap:
            self._last_extra[cause] = self._judged
            self.extra = True
        return True
