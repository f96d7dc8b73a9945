"""What is measured when a module is entered, calls a function, or returns."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor

from ..options import Options
from ..reduce import attention, moments, signals, units
from ..reduce.histograms import HISTOGRAMS
from ..reduce.meter import Meter
from ..reduce.parts import Part, Partials, Reducer
from ..reduce.splits import Layout, Split
from . import layouts, multihead, roles
from .plan import ModuleSite, Plan
from .tensors import dense


@dataclass(slots=True)
class Call:
    """A module that is running."""

    site: ModuleSite
    into: Partials
    after: ModuleSite | None  # the sibling that ran last
    given: Mapping[str, Part] | None = None  # a block's input
    child: ModuleSite | None = None  # the last of its layers to return
    fused: bool = False  # torch may run it as one kernel


@dataclass
class Recent:
    """The last tensor seen, since one module's output is often the next one's input, and its parent's output."""

    ref: Any = None
    version: int = 0
    parts: dict[str, Mapping[str, Part]] = field(default_factory=dict)

    def about(self, x: Tensor) -> dict[str, Mapping[str, Part]]:
        """The parts already measured on `x`, by reducer."""
        if x.is_inference():  # it has no version, so a write to it would go unnoticed
            return {}
        if self.ref is None or self.ref() is not x or self.version != x._version:
            self.ref, self.version, self.parts = weakref.ref(x), x._version, {}
        return self.parts


def _features_last(site: ModuleSite, x: Tensor) -> Tensor:
    return x.movedim(site.features.axis, -1) if site.features and site.features.axis != -1 else x


class Activations:
    def __init__(self, plan: Plan, options: Options, meter: Meter) -> None:
        self._plan = plan
        self._meter = meter
        self._counts_units = "activations" in options.log
        self._standard = self._counts_units and not options.units_only
        self._attention = "attention" in options.log
        self._extra = options.reducers_on("activations")
        if self._standard and "histograms" in options.log:
            self._extra.append(HISTOGRAMS["activations"])
        self._units = cache(lambda kind, shared: units.units(kind, options.dead_threshold, shared))
        self._split = cache(moments.split_activation)
        self._parts_only = cache(moments.parts_only)
        self._gate = units.gate_units(options.dead_threshold)

    def prepare(self) -> None:
        """Tell the meter of every reducer in the plan, since another rank may run a module that we skip."""
        meter = self._meter
        meter.know(moments.ACTIVATION, moments.ACTIVATION_GRADIENT, attention.FROM_LOGITS, self._gate, *self._extra)
        meter.know(signals.INPUT, signals.GAIN, signals.LOG_Z, signals.EXPERT_LOAD)
        meter.know(self._units(units.RELU, False), self._units(units.SOFT, False))
        meter.know(*(self._units(site.kind, True) for site in self._plan.modules if site.kind))
        meter.know(*(self._split(site.layout) for site in self._plan.modules if site.layout))

    def entered(self, call: Call, given: Tensor | None, recent: Recent) -> None:
        site = call.site
        if given is None or not self._standard or not site.measured:
            return
        known = recent.about(given)
        if site.is_block:
            if not known.get("activ") and (x := dense(given)) is not None:
                known["activ"] = moments.moments(x)
            call.given = known.get("activ") or None
        measured = next((parts for parts in known.values() if "absmax" in parts), None)
        if measured:
            self._meter.add(call.into, signals.INPUT, site.name, signals.input_parts(measured))
        elif (x := dense(given)) is not None:
            self._once(call, signals.INPUT, x, known)

    def returned(self, call: Call, output: Tensor, recent: Recent) -> None:
        site = call.site
        x = dense(output) if site.measured else None
        if x is None:
            return
        if self._standard:
            self._standard_output(call, x, recent.about(output))
        if self._counts_units:
            self._count_units(call, x)
        for reducer in self._extra:
            self._meter.measure(call.into, reducer, site.name, x)

    def _standard_output(self, call: Call, x: Tensor, known: dict[str, Mapping[str, Part]]) -> None:
        site = call.site
        if site.split is not None:
            self._plan.fit(site, x.shape[-1])
        if site.layout is None:
            parts = self._once(call, moments.ACTIVATION, x, known)
            if call.given is not None:
                self._meter.add(call.into, signals.GAIN, site.name, signals.gain_parts(call.given, parts))
        else:
            reducer = self._split(site.layout)
            known[reducer.name] = self._meter.measure(call.into, reducer, site.name, _features_last(site, x))
        if site.logits == x.shape[-1] and not x.is_complex():
            self._once(call, signals.LOG_Z, x, known)

    def _count_units(self, call: Call, x: Tensor) -> None:
        site = call.site
        if site.kind is not None:
            axis = roles.unit_axis(x, self._plan.nearby(site)) if x.ndim > 1 else -1
            source = call.after.name.rpartition(".")[2] if call.after else ""
            self._meter.measure(call.into, self._units(site.kind, True), site.name, x, axis, source)
        elif site.layout is not None and (x := _features_last(site, x)).shape[-1] == site.layout.width:
            self._plan.tell(site)
            self._meter.measure(call.into, self._gate, site.name, x, site.layout)

    def _once(
        self, call: Call, reducer: Reducer, x: Tensor, known: dict[str, Mapping[str, Part]]
    ) -> Mapping[str, Part]:
        """Measure `x` at this site, reusing what another site measured on the same tensor."""
        if known.get(reducer.name):
            self._meter.add(call.into, reducer, call.site.name, known[reducer.name])
        else:
            known[reducer.name] = self._meter.measure(call.into, reducer, call.site.name, x)
        return known[reducer.name]

    def inside(self, stack: list[Call], what: str, values: Sequence[Any], number: float) -> None:
        """Something happened inside the innermost running module."""
        call = stack[-1]
        if what == "softmax" and call.site.builtin and len(stack) > 1:  # an nn.Softmax works for its parent
            call = stack[-2]
        site = call.site
        if not site.chosen or (site.builtin and what != "multihead"):
            return
        if what == "route":
            self._route(call, *values)
        elif (x := dense(values[0])) is None:
            return
        elif what == "multihead":
            self._multihead(call, values)
        elif what in ("attention", "causal"):
            self._sdpa(call, x, values, what == "causal", number or None)
        elif what == "softmax":
            self._softmax(call, x)
        elif what == "experts":
            if self._standard and site.expert_layout is not None:
                name = f"{site.name}.gate_up_proj"
                self._meter.measure(call.into, self._split(site.expert_layout), name, x)
        elif self._counts_units and x.ndim > 1:
            self._functional(call, x, units.RELU if what.startswith("relu") else units.SOFT)

    def _functional(self, call: Call, x: Tensor, kind: units.Kind) -> None:
        site, child = call.site, call.child
        nearby = [child.features] if child and child.features else []
        axis = roles.unit_axis(x, nearby + self._plan.nearby(site))
        source = child.name.removeprefix(f"{site.name}.") if child else ""
        self._meter.measure(call.into, self._units(kind, False), site.name, x, axis, source)

    def _sdpa(self, call: Call, q: Tensor, values: Sequence[Any], causal: bool, scale: float | None) -> None:
        k, mask = dense(values[1]), values[2]
        if self._attention and k is not None and (mask is None or type(mask) is Tensor):
            self._meter.measure(call.into, attention.FROM_PROJECTIONS, call.site.name, q, k, mask, causal, scale)

    def _softmax(self, call: Call, logits: Tensor) -> None:
        site, module = call.site, call.site.ref()
        if not self._attention or not site.is_attention or logits.ndim < 3 or module is None:
            return
        if site.router and logits.shape[-1] == site.router[1] and logits.ndim == 3:
            return
        heads = layouts.heads_of(module).query if logits.ndim == 3 else None
        if heads and len(logits) % heads == 0:
            logits = logits.unflatten(0, (-1, heads))
        # Attention with sinks subtracts each row's maximum first, so its logits are not to be had.
        reducer = attention.FROM_SHIFTED_LOGITS if hasattr(module, "sinks") else attention.FROM_LOGITS
        self._meter.measure(call.into, reducer, site.name, logits)

    def _route(self, call: Call, scores: Tensor | None, chosen: Tensor | None) -> None:
        router, scores = call.site.router, dense(scores)
        if self._standard and router and scores is not None and scores.shape[-1] == router[1]:
            self._meter.measure(call.into, signals.EXPERT_LOAD, router[0], scores, chosen)

    def _multihead(self, call: Call, values: Sequence[Any]) -> None:
        module: Any = call.site.ref()
        projected = multihead.projections(module, *values[:3]) if self._standard or self._attention else []
        for letter, x in zip("qkv", projected if self._standard else (), strict=False):
            layout = Layout(Split({letter: module.num_heads}), module.head_dim)
            self._meter.measure(call.into, self._parts_only(layout), call.site.name, x)
        if projected and self._attention:
            arguments = multihead.attention_arguments(module, *projected[:2], *values[3:])
            self._meter.measure(call.into, attention.FROM_PROJECTIONS, call.site.name, *arguments)
