"""What the watcher measures when a module is entered, calls a function, or returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..messages import Messages, some
from ..model import layouts, roles
from ..model.plan import ModuleSite, Plan
from ..model.tensors import dense
from ..options import Options
from ..record.keys import is_within
from ..reduce import attention, kernels, moments, signals, units
from ..reduce.batches import Result
from ..reduce.buffer import Buffer
from ..reduce.histograms import bin_count, histogram
from ..reduce.splits import Layout, Split
from ..schema import measurements as m
from ..schema.irregular import UnitGroup
from . import multihead
from .base import Call, ForwardMeasurer
from .meter import Meter


def _features_last(site: ModuleSite, x: Tensor) -> Tensor:
    return x.movedim(site.features.axis, -1) if site.features and site.features.axis != -1 else x


class Activations(ForwardMeasurer):
    def __init__(self, plan: Plan, options: Options, meter: Meter, messages: Messages) -> None:
        self._plan = plan
        self._options = options
        self._meter = meter
        self._messages = messages
        self._standard, self._counts_units = m.OUTPUT in meter.taken, m.UNITS in meter.taken
        self._attention = m.ATTENTION in meter.taken
        self._histograms = self._standard and m.HISTOGRAMS["activations"] in meter.taken
        self._extras = meter.extras["activations"]
        self._moments_only = self._standard and not (self._histograms or self._extras)
        self._wanted = any(of.on == "activations" and of not in m.HISTOGRAMS.values() for of in meter.taken)
        self.sees_gradients = m.OUTPUT_GRADIENT in meter.taken

    def modules(self) -> list[ModuleSite]:
        if not self._wanted and self._options.clock != "forward":
            return super().modules()
        plan = self._plan
        plan.refresh()
        self.sees_functions = plan.calls_functions and not (self._options.compiled == "skip" and plan.has_compiled)
        return plan.modules

    def entered(self, call: Call, given: Tensor) -> None:
        if self._standard and call.site.measured:
            known = call.recent.about(given)
            how = "moments" if call.site.is_block or "moments" in known else "absmax"
            call.given = self._once(call, m.INPUT, given, known, how)

    def returned(self, call: Call, output: Tensor) -> Result | None:
        site, result = call.site, None
        if not site.measured:
            return None
        if self._moments_only and site.is_ordinary and output.dtype is not torch.float16:  # as most are
            return self._once(call, m.OUTPUT, output, call.recent.about(output), "moments")
        if (x := dense(output)) is None:
            return None
        if self._standard:
            result = self._output(call, x, call.recent.about(output))
        if self._counts_units and (site.kind or site.layout):
            self._count_units(call, x)
        if self._histograms:
            of = m.HISTOGRAMS["activations"]
            self._meter.measure(call.into, of, site.name, histogram, x, shape=[bin_count(whole=False)])
        for extra in self._extras:
            extra(call.into, site.name, x)
        return result

    def layer(self, call: Call, given: Tensor | None, output: Tensor) -> None:
        """Where the output is known at once and is finite, so was the input."""
        if given is None or not (self._standard and call.site.measured and output.is_cpu and kernels.native):
            return super().layer(call, given, output)
        call.into.write(self._meter.place(m.INPUT, call.site.name), (0.0,))  # it keeps its place in the order
        result = self.returned(call, output)
        if type(result) is not tuple or not math.isfinite(result[0]):
            self.entered(call, given)

    def _once(self, call: Call, of: m.Measurement, x: Tensor, known: dict[str, Result], how: str) -> Result | None:
        """Measure `x` at this site, or reuse what another site measured on the same tensor."""
        into, result = call.into, known.get(how)
        if result is None and how != "log_z" and (result := kernels.moments(x)):
            known["moments"] = result
        if result is not None:
            into.write(self._meter.place(of, call.site.name), result)
        elif (values := dense(x)) is not None:
            args = (values, into.batcher) if how == "moments" else (values,)
            if (result := self._meter.measure(into, of, call.site.name, _WAYS[how], *args)) is not None:
                known[how] = result
        return result

    def _output(self, call: Call, x: Tensor, known: dict[str, Result]) -> Result | None:
        site, into, place = call.site, call.into, self._meter.place
        if site.split is not None:
            self._plan.fit(site, x.shape[-1])
        if site.layout is not None:
            result = self._split(call, site.name, _features_last(site, x), site.layout)
            known.update({} if result is None else {"moments": result})
        else:
            result = self._once(call, m.OUTPUT, x, known, "moments")
            if result is not None and site.is_block and call.given is not None:
                into.write(place(m.GAIN, site.name), call.given)
                into.write(place(m.GAIN, site.name), result, len(m.MOMENTS))
        if result is not None and x.dtype is torch.float16:
            into.write(place(m.FLOAT16, site.name), result)
        if site.logits and site.logits == x.shape[-1] and not x.is_complex():
            self._once(call, m.LOG_Z, x, known, "log_z")
        return result

    def _split(self, call: Call, name: str, x: Tensor, layout: Layout, whole: bool = True) -> Result | None:
        """The norms of the parts of `x`, and with `whole`, all that any output gets."""
        into, (chunks, rest) = call.into, divmod(x.shape[-1], layout.chunk)
        of, shape = (m.OUTPUT, ()) if whole else (m.CHUNKS, (chunks, layout.labels))
        args = (x, into.batcher, 0 if rest else layout.chunk)
        result = self._meter.measure(into, of, name, moments.moments, *args, shape=shape)
        if whole and not rest and result is not None:
            into.write(self._meter.place(m.CHUNKS, name, chunks, layout.labels), result)
        return result

    def _count_units(self, call: Call, x: Tensor) -> None:
        site = call.site
        if site.kind is not None:
            axis = roles.unit_axis(x, self._plan.nearby(site)) if x.ndim > 1 else -1
            self._units(call, x, site.kind, axis, True, call.after.name.rpartition(".")[2] if call.after else "")
        elif site.layout is not None and (x := _features_last(site, x)).shape[-1] == site.layout.width:
            self._plan.tell(site)
            start, end = site.layout.span("gate")
            if width := (end - start) * site.layout.split.groups:
                shape = (width, UnitGroup(0.0, 0.0, self._options.dead_threshold, False, ""))
                args = (call.into.batcher, x, site.layout)
                self._meter.measure(call.into, m.UNITS, site.name, units.gate_units, *args, shape=shape)

    def _units(self, call: Call, x: Tensor, kind: units.Kind, axis: int, shared: bool, source: str) -> None:
        of, into = m.BOUNDED_UNITS if kind.reach else m.UNITS, call.into
        shape = (x.shape[axis], UnitGroup(kind.rest, kind.reach, self._options.dead_threshold, shared, source))
        self._meter.measure(into, of, call.site.name, units.units, into.batcher, x, kind, axis, shape=shape)

    def inside(self, stack: list[Call], what: str, values: Sequence[Any], number: float) -> None:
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
            k, mask = dense(values[1]), values[2]
            if k is not None and (mask is None or type(mask) is Tensor):
                self._heads(call, attention.from_projections, x, k, mask, what == "causal", number or None)
        elif what == "softmax":
            self._softmax(call, x)
        elif what == "experts":
            if self._standard and site.expert_layout is not None:
                name = f"{site.name}.gate_up_proj"
                if (result := self._split(call, name, x, site.expert_layout)) is not None and x.dtype is torch.float16:
                    call.into.write(self._meter.place(m.FLOAT16, name), result)
        elif self._counts_units and x.ndim > 1:
            self._functional(call, x, units.RELU if what.startswith("relu") else units.SOFT)

    def _functional(self, call: Call, x: Tensor, kind: units.Kind) -> None:
        site, child = call.site, call.child
        nearby = [child.features] if child and child.features else []
        axis = roles.unit_axis(x, nearby + self._plan.nearby(site))
        self._units(call, x, kind, axis, False, child.name.removeprefix(f"{site.name}.") if child else "")

    def _heads(self, call: Call, how: Any, x: Tensor, *args: Any) -> None:
        if self._attention:
            into, shape = call.into, [attention.head_count(x)]
            self._meter.measure(into, m.ATTENTION, call.site.name, how, into.batcher, x, *args, shape=shape)

    def _softmax(self, call: Call, logits: Tensor) -> None:
        site, module = call.site, call.site.ref()
        if not site.is_attention or logits.ndim < 3 or module is None:
            return
        if site.router and logits.shape[-1] == site.router[1] and logits.ndim == 3:
            return
        heads = layouts.heads_of(module).query if logits.ndim == 3 else None
        if heads and len(logits) % heads == 0:
            logits = logits.unflatten(0, (-1, heads))
        # Attention with sinks subtracts each row's maximum first, so its logits are not to be had.
        self._heads(call, attention.from_logits, logits, hasattr(module, "sinks"))

    def _route(self, call: Call, scores: Tensor | None, chosen: Tensor | None) -> None:
        router, scores = call.site.router, dense(scores)
        if self._standard and router and scores is not None and scores.shape[-1] == router[1]:
            self._meter.measure(call.into, m.EXPERTS, router[0], signals.expert_load, scores, chosen, shape=router[1:])

    def _multihead(self, call: Call, values: Sequence[Any]) -> None:
        module: Any = call.site.ref()
        projected = multihead.projections(module, *values[:3]) if self._standard or self._attention else []
        for letter, x in zip("qkv", projected if self._standard else (), strict=False):
            self._split(call, call.site.name, x, Layout(Split({letter: module.num_heads}), module.head_dim), False)
        if projected and self._attention:
            arguments = multihead.attention_arguments(module, *projected[:2], *values[3:])
            self._heads(call, attention.from_projections, *arguments)

    def output_gradient(self, into: Buffer, site: str, gradient: Tensor, scale: Tensor | None) -> None:
        self._meter.measure(into, m.OUTPUT_GRADIENT, site, lambda: [*moments.sizes([gradient])[0], factor(scale)])

    def report_gaps(self, buffer: Buffer) -> None:
        """Say what should have been seen on a sampled step, and was not."""
        ran = {place.site for place in buffer.places if place.measurement.on == "activations"}
        if not ran and self._standard and any(site.measured for site in self._plan.modules):
            self._messages.warn(
                "no forward hook fired on a sampled step, so it has no activations. The model may run as a "
                "CUDA graph, a traced or exported copy, or under torch.func; or watch() was given another copy."
            )
        expected = (
            [s.name for s in self._plan.modules if s.holds_attention and s.name in ran] if self._attention else []
        )
        seen = {place.site for place in buffer.places if expected and place.measurement is m.ATTENTION}
        if blind := [name for name in expected if name not in seen and not any(is_within(s, name) for s in seen)]:
            self._messages.say(
                f"cannot see into the attention of {some(blind)}: a custom kernel, or a part of compiled "
                "code that no function mode reaches. It has no attn_max_logit and no attn_entropy.",
                topic="blind",
            )


def factor(scale: Tensor | None) -> Any:
    return 1.0 if scale is None else scale.reshape(())


_WAYS: dict[str, Any] = {"moments": moments.moments, "absmax": moments.absmax, "log_z": signals.log_z}
