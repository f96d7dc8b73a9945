"""Finished steps on their way to the host, where they become `Step` and `Sample` events, in order."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from ..record.events import Sample, Step
from ..record.keys import GRAD_NORM, OVERHEAD
from ..reduce.meter import Meter
from ..reduce.transfer import Transfer
from .ranks import Merged
from .rounds import REPLICATED, SHARDED, STATE
from .sites import ParameterSite

_CARRIERS = 8


@dataclass
class Attempt:
    """An optimizer step, which may turn out to have been skipped."""

    transfer: Transfer
    parameters: list[ParameterSite]
    sampled: bool
    uncertain: bool
    early: bool = True  # its gradients were read at the end of backward
    facts: dict[str, list[str]] = field(default_factory=dict)
    merged: Future[Merged] | None = None
    step: int | None = None
    skipped: bool = False


class Outbox:
    def __init__(
        self,
        meter: Meter,
        on_step: Callable[[Step, bool], bool],
        on_event: Callable[[Sample | Step], None],
        overhead: Callable[[], float],
    ) -> None:
        """`on_step(step, sampled)` says whether the step is unusual enough to keep its carriers."""
        self.resolve: Callable[[Attempt], Merged] | None = None  # set once there are other ranks
        self.settled = 0  # steps known to have been taken
        self.every_step = True
        self._meter = meter
        self._on_step = on_step
        self._on_event = on_event
        self._overhead = overhead
        self._queue: deque[Attempt] = deque()
        self._skips = self._streak = 0

    @property
    def step(self) -> int:
        """The number of the next step, if none of those still on the device was skipped."""
        return self.settled + sum(attempt.step is None for attempt in self._queue)

    @property
    def uncertain(self) -> bool:
        return any(attempt.uncertain and attempt.step is None for attempt in self._queue)

    def push(self, attempt: Attempt) -> None:
        self._queue.append(attempt)

    def number_all(self) -> None:
        """Give every attempt its step. This waits for the device only where it alone knows of a skip."""
        for attempt in self._queue:
            self._number(attempt)

    def deliver(self, wait: bool = False) -> None:
        """Hand on what has arrived; with `wait`, everything."""
        while self._queue and (wait or self._has_arrived(self._queue[0])):
            attempt = self._queue.popleft()
            self._number(attempt)
            self._emit(attempt, self.resolve(attempt) if self.resolve else Merged(attempt.transfer.totals()))

    def _has_arrived(self, attempt: Attempt) -> bool:
        if self.resolve is not None and (attempt.merged is not None or attempt.transfer.is_async):
            # Ranks must act on a step at the same moment, so each gives it until the end of the next.
            return len(self._queue) > 1
        return attempt.transfer.ready()

    def _number(self, attempt: Attempt) -> None:
        if attempt.step is None:
            attempt.step = self.settled
            flag = attempt.transfer.totals().get(STATE, {}).get("skipped") if attempt.uncertain else None
            attempt.skipped = bool(flag)
            self.settled += not attempt.skipped

    def _emit(self, attempt: Attempt, merged: Merged) -> None:
        assert attempt.step is not None
        self._skips += attempt.skipped
        self._streak = self._streak + 1 if attempt.skipped else 0
        vectors = [merged.totals[slot]["squares"] for slot in (REPLICATED, SHARDED) if slot in merged.totals]
        squares = np.sum(vectors, axis=0) if vectors else None
        norm = math.nan if squares is None else math.sqrt(squares.sum())
        if attempt.skipped or (squares is not None and self.every_step):
            step = Step(attempt.step, norm, attempt.skipped)
            if self._on_step(step, attempt.sampled) and squares is not None:
                step = replace(step, carriers=_carriers(attempt.parameters, squares))
            self._on_event(step)
        # Of a long run of skipped attempts, the 1st, 2nd, 4th, 8th ... are kept.
        if attempt.sampled and self._streak & (self._streak - 1) == 0:
            self._on_event(self._sample(attempt, merged, None if squares is None else norm))

    def _sample(self, attempt: Attempt, merged: Merged, norm: float | None) -> Sample:
        assert attempt.step is not None
        sample = self._meter.sample(attempt.step, merged.totals)
        values = {**sample.values, **merged.marks, OVERHEAD: self._overhead()}
        if norm is not None:
            values[GRAD_NORM] = norm
        values.update({f"watch/{k}": float(v) for k, v in merged.totals.get(STATE, {}).items() if k != "skipped"})
        if "watch/loss_scale" in values or self._skips:
            values["watch/skipped"] = float(self._skips)
            self._skips *= attempt.skipped
        if estimated := attempt.facts.get("update_estimated"):
            values["watch/update_estimated"] = float(len(estimated))
        return Sample(attempt.step, values, sample.histograms, attempt.facts, attempt.skipped)


def _carriers(parameters: list[ParameterSite], squares: np.ndarray) -> dict[str, float]:
    """The largest gradients; of non-finite ones the last, since backward meets those first."""
    broken = np.flatnonzero(~np.isfinite(squares))
    chosen = broken[::-1] if len(broken) else np.argsort(-squares, kind="stable")
    return {parameters[i].name: math.sqrt(squares[i]) for i in chosen[:_CARRIERS]}
