"""Reading gradients at the end of a backward pass: reduced over ranks, and not yet clipped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..messages import Messages
from ..options import Options
from ..reduce import moments
from ..reduce.histograms import HISTOGRAMS
from ..reduce.memory import real
from ..reduce.meter import Meter
from ..reduce.parts import Max, Partials, Piece
from . import private, scaler
from .entries import Entries
from .sites import ParameterSite, Sites
from .tensors import local


class Gradient(NamedTuple):
    """One parameter's gradient, measured. `norm` still holds the loss scale."""

    norm: Piece
    scale: Tensor | None
    partials: Partials | None  # on sampled steps


@dataclass
class Reading:
    """All gradients at one moment, and the parameters that an optimizer has since stepped."""

    gradients: dict[str, Gradient]
    stepped: set[str] = field(default_factory=set)


def local_gradients(sites: list[ParameterSite], messages: Messages) -> list[tuple[ParameterSite, Tensor]]:
    """The parameters that have a gradient, with this process's part of it."""
    found = []
    for site in sites:
        parameter = site.get()
        if parameter is None or parameter.grad is None:
            continue
        if (gradient := local(parameter.grad)) is not None:
            found.append((site, gradient))
        elif site.shards:
            messages.say(
                f"the gradients of {site.name} and its like are still unsummed across ranks after backward, "
                "so they are left out, also from watch/grad_norm.",
                topic="partial gradients",
            )
    return found


class GradientProbe:
    """Hooks on parameters, which only tell that a backward pass is under way.

    A sampled step hooks every parameter. The steps between keep the first and the last that each
    backward pass reached.
    """

    def __init__(self, sites: Sites, options: Options, meter: Meter, entries: Entries, messages: Messages) -> None:
        self.on_start: Callable[[bool], None] = lambda discarded: None
        self.on_end: Callable[[], None] = lambda: None
        self.reading: Reading | None = None
        self.deaf = False
        self.late = not private.SEES_BACKWARD  # read at the optimizer's step instead
        self._sites = sites
        self._options = options
        self._meter = meter
        self._messages = messages
        self._touched = self._parameter_hook()
        self._ended = entries.hook(self._on_backward_end, "read the gradients")
        self._follow = entries.hook(self._await_end, "follow the backward pass")
        self._last_task = -1
        self._handles: dict[str, tuple[int, Any]] = {}
        self._anchors: set[str] = set()
        self._queued: set[int] = set()
        self._reached: list[str] = []  # the first and the latest parameter of this pass
        self._detailed = self._on = False

    def track(self, detailed: bool, between: bool) -> None:
        """Set the hooks for the coming step. `between`: the global norm is wanted even if it is not sampled."""
        wanted = detailed or between
        if not wanted:
            self.reading = None
        if detailed or self._detailed or wanted != self._on:
            if detailed and not self._detailed:
                self._anchors = set()
            self._detailed, self._on = detailed, wanted
            self.rehook()

    def rehook(self) -> None:
        parameters = {}
        for site in self._sites.parameters if self._on and private.SEES_BACKWARD else ():
            if self._detailed or not self._anchors or site.name in self._anchors:
                parameter = site.get()
                if parameter is not None and parameter.requires_grad and parameter.is_leaf:
                    parameters[site.name] = parameter
        for name, (identity, handle) in list(self._handles.items()):
            if id(parameters.get(name)) != identity:
                handle.remove()
                del self._handles[name]
        for name, parameter in parameters.items():
            if name not in self._handles and local(parameter) is not None:
                handle = parameter.register_post_accumulate_grad_hook(partial(self._touched, name))
                self._handles[name] = (id(parameter), handle)

    def _parameter_hook(self) -> Callable[[str, Tensor], None]:
        def touched(name: str, parameter: Tensor) -> None:
            if not self.deaf:
                if private.graph_task_id() not in self._queued:  # only this could fail, so only this pays for a guard
                    self._follow()
                self._reached[1:] = [name]

        return private.never_entered(touched)

    def output_reached(self) -> None:
        """A backward pass has reached the output of a forward pass."""
        task = private.graph_task_id()
        if task != self._last_task and not self.deaf:
            # Passes that are still queued never ended: they raised.
            self.on_start(bool(self._queued - {task}) or (task not in self._queued and self._were_reset()))
            self._queued &= {task}
            self._last_task = task
            self._await_end()

    def _await_end(self, *gradients: Any) -> None:
        task = private.graph_task_id()
        if task not in self._queued:
            self._queued.add(task)
            # DDP and FSDP2 finish reducing in callbacks of their own. One queued by a callback runs after them.
            private.queue_callback(partial(private.queue_callback, self._ended))

    def _were_reset(self) -> bool:
        if self.reading is None or self.reading.stepped:
            return False
        had = (site.get() for site in self._sites.parameters if site.name in self.reading.gradients)
        return all(parameter is None or parameter.grad is None for parameter in had)

    def _on_backward_end(self) -> None:
        outer = private.autograd_node()
        if outer is not None:  # reentrant checkpointing ran this pass inside a node of the real one
            self._queued.discard(private.graph_task_id())
            outer.register_hook(self._follow)
            return
        self._queued.clear()
        changed = self._detailed and self._sites.refresh_parameters()
        if changed:
            self.rehook()
        if self._reached or changed:
            self._anchors.update(self._reached)
            self._reached = []
            if not self.late and self._on:
                self._read()
        self.on_end()

    def ensure(self, names: set[str] | None) -> None:
        """Read now, unless a backward pass has left a reading for the parameters about to be stepped."""
        if not self._on or self.deaf:
            return
        reading = self.reading
        stale = reading is not None and bool(reading.stepped if names is None else reading.stepped & names)
        if reading is None or stale:
            self._read()
            if not self.late:  # the hooked parameters were passed by, so hook them all
                self._anchors = set()
                self.rehook()

    def _read(self) -> None:
        self.reading = None
        found = [] if self._sites.foreign else local_gradients(self._sites.parameters, self._messages)
        if not found:
            return
        scale = scaler.current_scale()
        norms: dict[str, Piece] = {}
        details = self._details([each for each in found if each[0].chosen], scale, norms) if self._detailed else {}
        rest = {site.name: real(gradient) for site, gradient in found if site.name not in norms}
        norms.update(zip(rest, moments.norms(list(rest.values())), strict=True))
        self.reading = Reading(
            {site.name: Gradient(norms[site.name], scale, details.get(site.name)) for site, _ in found}
        )

    def _details(
        self, chosen: list[tuple[ParameterSite, Tensor]], scale: Tensor | None, norms: dict[str, Piece]
    ) -> dict[str, Partials]:
        """A sampled step's statistics. The norms that they find on the way are put in `norms`."""
        details = {site.name: Partials() for site, _ in chosen}
        standard = "gradients" in self._options.log
        if standard:
            measured = moments.magnitudes([real(x) for _, x in chosen], [x.numel() for _, x in chosen])
            for (name, into), parts in zip(details.items(), measured, strict=True):
                norms[name] = moments.norm_in(parts)
                self._meter.add(
                    into, moments.GRADIENT, name, parts if scale is None else {**parts, "scale": Max(scale)}
                )
        histograms = standard and "histograms" in self._options.log
        extra = self._options.reducers_on("gradients")
        for site, gradient in chosen if histograms or extra else ():
            gradient = scaler.unscaled(gradient)
            if histograms:
                self._meter.measure(details[site.name], HISTOGRAMS["gradients"], site.name, gradient, not site.shards)
            for reducer in extra if gradient.numel() else ():
                self._meter.measure(details[site.name], reducer, site.name, gradient)
        return details
