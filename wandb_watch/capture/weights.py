"""Weights before a step, and what the step did to them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..messages import Messages
from ..options import Options
from ..reduce import kernels, moments, updates
from ..reduce.histograms import HISTOGRAMS
from ..reduce.memory import real
from ..reduce.meter import Meter
from ..reduce.parts import Partials, Piece
from ..reduce.spectrum import SPECTRUM
from .sites import ParameterSite, Sites
from .tensors import local


class Snapshot:
    """The chosen parameters on one sampled step. Creating it measures them."""

    def __init__(self, sites: Sites, options: Options, meter: Meter, messages: Messages) -> None:
        self.partials = Partials()
        self.estimated: list[str] = []
        self._options = options
        self._meter = meter
        self._messages = messages
        self._old: dict[ParameterSite, tuple[Tensor, int]] = {}
        self._norms: dict[ParameterSite, Piece] = {}
        self._sites = [] if sites.foreign else [site for site in sites.parameters if site.chosen]
        if options.wants("parameters"):
            with messages.guard("measure the weights"):
                self._measure(self._values(self._sites))

    @staticmethod
    def _values(sites: Collection[ParameterSite]) -> dict[ParameterSite, Tensor]:
        held = ((site, site.get()) for site in sites)
        return {site: x for site, p in held if p is not None and (x := local(p)) is not None}

    def _measure(self, weights: dict[ParameterSite, Tensor]) -> None:
        log, meter = self._options.log, self._meter
        if "parameters" in log:
            measured = moments.magnitudes([real(x) for x in weights.values()], [x.numel() for x in weights.values()])
            for site, parts in zip(weights, measured, strict=True):
                self._norms[site] = moments.norm_in(parts)
                if site.shards or weights[site].numel():
                    meter.add(self.partials, moments.WEIGHT, site.name, parts)
        for site, x in weights.items():
            if "parameters" in log and "histograms" in log:
                meter.measure(self.partials, HISTOGRAMS["parameters"], site.name, x, not site.shards)
            if "singular_values" in log and x.ndim > 1 and x.is_floating_point() and x.layout == torch.strided:
                if site.shards > 1:
                    self._messages.say("singular values of sharded weights are not measured.")
                elif x.numel():
                    meter.measure(self.partials, SPECTRUM, site.name, x)
            for reducer in self._options.reducers_on("parameters") if x.numel() else ():
                meter.measure(self.partials, reducer, site.name, x)

    def remember(self, names: Collection[str] | None) -> None:
        """Copy the trainable weights among `names` (all, if None), as far as the budget allows."""
        if not self._options.wants("updates"):
            return
        trainable = [s for s in self._sites if (p := s.get()) is not None and (p.requires_grad or p.grad is not None)]
        weights = self._values([site for site in trainable if names is None or site.name in names])
        weights = {site: x for site, x in weights.items() if x.layout == torch.strided}
        strides = updates.strides_within(list(weights.values()), self._options.update_budget)
        self._old = {}
        with self._messages.guard("copy the weights for update_ratio; lower update_budget if memory is short"):
            kept = updates.copies(list(map(updates.thinned, weights.values(), strides)))
            self._old = dict(zip(weights, zip(kept, strides, strict=True), strict=True))

    def compare(self, optimizer: Any = None) -> None:
        """Measure the change since `remember`, and let the copies go."""
        old, self._old = self._old, {}
        now = self._values(old)
        befores = {site: self._norms[site] for site in now if old[site][1] == 1 and site in self._norms}
        missing = [site for site in now if site not in befores]
        befores.update(zip(missing, moments.norms([real(old[site][0]) for site in missing]), strict=True))
        self.estimated += [site.name for site in now if old[site][1] > 1]
        new = {site: updates.thinned(x, old[site][1]) for site, x in now.items()}
        changes: dict[ParameterSite, Piece] = {}
        if "optimizer_state" not in self._options.log and not self._options.reducers_on("updates"):
            # Nothing else needs the differences, so the kernels may skip writing them.
            changes = {site: norm for site, x in new.items() if (norm := kernels.distance(old[site][0], x)) is not None}
        changes.update(self._subtract({s: (*old[s], x) for s, x in new.items() if s not in changes}, optimizer))
        for site in now if "updates" in self._options.log else ():
            parts = updates.update_parts(befores[site], changes[site], old[site][1])
            self._meter.add(self.partials, updates.UPDATE, site.name, parts)

    def _subtract(
        self, weights: dict[ParameterSite, tuple[Tensor, int, Tensor]], optimizer: Any
    ) -> dict[ParameterSite, Piece]:
        """The norm of each change, from the old weight, its stride and the new one. Each change is inspected."""
        drops = updates.drops([each[0] for each in weights.values()], [each[2] for each in weights.values()])
        in_place, norms = {}, {}
        for (site, (copy, stride, _)), drop in zip(weights.items(), drops, strict=True):
            self._inspect(site, drop, stride, coarse=drop is not copy, optimizer=optimizer)
            # What is in the copy's own memory can wait for one multi-tensor call; a new tensor cannot.
            if drop is copy:
                in_place[site] = real(drop)
            else:
                (norms[site],) = moments.norms([drop])
        return norms | dict(zip(in_place, moments.norms(list(in_place.values())), strict=True))

    def _inspect(self, site: ParameterSite, drop: Tensor, stride: int, coarse: bool, optimizer: Any) -> None:
        log, meter = self._options.log, self._meter
        for reducer in self._options.reducers_on("updates") if drop.numel() else ():
            meter.measure(self.partials, reducer, site.name, -drop)
        detailed = "optimizer_state" in log
        parameter = site.get() if detailed or (coarse and "updates" in log) else None
        gradient = None if parameter is None or parameter.grad is None else local(parameter.grad)
        if gradient is None or gradient.layout != torch.strided:
            return
        meter.measure(self.partials, updates.LOST, site.name, drop, updates.thinned(gradient, stride))
        state = optimizer.state.get(parameter, {}) if detailed and optimizer is not None else {}
        second = local(state["exp_avg_sq"]) if isinstance(state.get("exp_avg_sq"), Tensor) else None
        if second is not None and second.shape == gradient.shape and "step" in state:
            group = next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
            if "betas" in group and isinstance(group.get("eps"), float):
                correction = 1 - group["betas"][1] ** state["step"]
                meter.measure(self.partials, updates.ADAM, site.name, second, gradient, correction, group["eps"])
