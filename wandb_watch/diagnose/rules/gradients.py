"""Gradients that jump, fade or never come."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping

from ...messages import some
from ...record.events import Finding, Step
from ...record.keys import GRAD_NORM, ROOT, block_of, is_within, make_key, parent_of
from ..evidence import Streaks, finite, holder, in_execution_order, matrices
from ..rule import Rule
from ..spikes import SIGMAS, WINDOW, NormHistory
from ..view import View


class GradientSpike(Rule):
    kind = "grad_spike"
    remedy = "inspect that step's batch, and clip gradients."
    threshold = SIGMAS

    def __init__(self) -> None:
        self._history = NormHistory()
        self._quiet_until = 0

    def on_step(self, step: Step) -> Iterator[Finding]:
        if step.skipped or not math.isfinite(step.grad_norm):
            return
        if self._history.is_spike(step.grad_norm, self.threshold) and step.step >= self._quiet_until:
            self._quiet_until = step.step + WINDOW  # what follows a spike is its echo
            usual = self._history.quantile(0.5)
            carriers = _most_of(step.carriers or {}, step.grad_norm)
            text = f"The gradient norm is {step.grad_norm:.3g}, {step.grad_norm / usual:.3g} times its recent median."
            text += f" Most of it is in {some(carriers)}." if carriers else ""
            site = holder(carriers) if carriers else ROOT
            yield self.finding(site, step.step, text, key=GRAD_NORM, median=usual, carriers=dict(step.carriers or {}))


def _most_of(norms: Mapping[str, float], total: float) -> list[str]:
    """The fewest parameters that carry two thirds of the squared norm, if those that were kept do."""
    carried = itertools.accumulate((norm / total) ** 2 for norm in norms.values())
    return list(norms)[: next((count for count, part in enumerate(carried, 1) if part > 2 / 3), 0)]


class NotUpdating(Rule):
    kind = "not_updating"
    remedy = "add them to the optimizer or find the detach(); if they are meant to stay, set requires_grad=False."

    def __init__(self) -> None:
        self._forgotten: Streaks[str] = Streaks()
        self._cut_off: Streaks[str] = Streaks()
        self._norms: dict[str, float | None] = {}

    def on_sample(self, sample: View) -> Iterator[Finding]:
        if sample.skipped:
            return
        no_optimizer, no_gradient = (sample.facts.get(fact, []) for fact in ("no_optimizer", "no_gradient"))
        # With neither a gradient nor an optimizer, it is set aside on purpose, like a target network.
        aside = set(no_optimizer) & set(no_gradient)
        if names := self._forgotten.update(sample.step, [name for name in no_optimizer if name not in aside]):
            text = f"{_count(names)} gradients, but no optimizer holds them: {some(names)}."
            yield self.finding(holder(names), sample.step, text, key=make_key("grad_norm", names[0]), count=len(names))
        # A module that did not run, like an expert without tokens, is not cut off.
        ran = sample.sites("activ")
        norms = {n: sample.sites("weight_norm").get(n) for n in no_gradient if n not in aside and parent_of(n) in ran}
        # Nor is one that has moved since the last sample: it gets its gradients on other steps.
        cut_off = [name for name, norm in norms.items() if self._norms.get(name, norm) == norm]
        self._norms = norms
        if names := in_execution_order(sample, self._cut_off.update(sample.step, cut_off)):
            block = block_of(names[-1])
            inside = [name for name in names if block and is_within(name, block.name)]
            last = holder(inside or names[-1:])
            text = f"{_count(names)} no gradient, though in use: {some(names)}. The last of them are in {last}."
            key = make_key("weight_norm", names[-1])
            yield self.finding(holder(names), sample.step, text, key=key, count=len(names), last=last)


def _count(names: list[str]) -> str:
    return f"{len(names)} parameters get" if len(names) > 1 else "1 parameter gets"


class GradientVanishing(Rule):
    kind = "gradient_vanishing"
    needs = ("grad_rms",)
    remedy = "check the initialisation, and add normalisation or residual connections."
    threshold = 1e-4  # gradient RMS near the input, over that near the output

    def __init__(self) -> None:
        self._streaks: Streaks[None] = Streaks()

    def on_sample(self, sample: View) -> Iterator[Finding]:
        rms = finite(sample.sites("grad_rms"))
        # Exact zeros are a gate that starts closed, not a fading signal.
        names = in_execution_order(sample, [name for name in matrices(sample) if rms.get(name, 0) > 0])
        quarter = len(names) // 4
        levels = [statistics.median(rms[n] for n in names[i * quarter :][:quarter]) for i in range(4) if quarter]
        fading = bool(levels) and levels == sorted(levels) and levels[0] < self.threshold * levels[-1]
        if self._streaks.update(sample.step, [None] * fading):
            faint = [name for name in names if rms[name] < math.sqrt(self.threshold) * levels[-1]]
            first, last = names[0], names[-1]
            text = f"Gradient RMS falls from {rms[last]:.2g} at {last} to {rms[first]:.2g} at {first}."
            key = make_key("grad_rms", first)
            yield self.finding(holder(faint), sample.step, text, key=key, ratio=levels[0] / levels[-1])
