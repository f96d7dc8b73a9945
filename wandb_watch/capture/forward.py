"""Following forward passes while hooks are on: which module is running, and in what kind of pass."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..messages import Messages, some
from ..options import Options
from ..record.keys import is_within
from ..reduce.meter import Meter
from ..reduce.moments import ACTIVATION_GRADIENT
from ..reduce.parts import Partials
from . import compiled, fittings, private, roles, scaler
from .activations import Activations, Call, Recent
from .entries import Entries
from .passes import Passes
from .plan import ModuleSite, Plan
from .taps import Spy, Tap
from .tensors import dense, main_input, main_output, tensors_in


class _Thread(threading.local):
    """The pass that is under way on one thread."""

    def __init__(self) -> None:
        self.stack: list[Call] = []
        self.training = False
        self.wanted = False
        self.spying = False
        self.main = Partials()
        self.frozen = Partials()  # what a training pass ran under no_grad
        self.recent = Recent()


def _is_real() -> bool:
    """Whether tensors hold real values now, and may be read without disturbing a recording."""
    if private.in_functorch() or torch.jit.is_tracing() or torch.compiler.is_compiling():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _trains(grad: bool) -> bool:
    # The first pass of reentrant checkpointing has gradients off, and forward gradients too.
    return grad or not (private.forward_grad_enabled() or torch.is_inference_mode_enabled())


def _is_recursive(module: Any) -> bool:
    """Whether the module that is being called is also running further up this thread's stack."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_call_impl")
    return sum(frame.f_locals.get("self") is module for frame in frames) > 1


def _graph_nodes(output: Any) -> list[Any]:
    # A view that is later written in place loses its own node, but not that of its base.
    tensors = [each for x in tensors_in(output) for each in (x, x._base) if each is not None]
    return [x.grad_fn for x in tensors if x.grad_fn is not None]


class ForwardProbe:
    """Module hooks, on between `arm` and `disarm`. The owner sets the `on_` callbacks that it needs."""

    def __init__(self, plan: Plan, options: Options, meter: Meter, entries: Entries, messages: Messages) -> None:
        self.on_first_pass: Callable[[], None] = lambda: None
        self.on_pass: Callable[[bool], None] = lambda of_root: None
        self.on_backward: Callable[[], None] = lambda: None
        self.passes = Passes(entries.hook, lambda: self.on_backward())
        self.wants_idle = True  # passes without gradients count until there has been a backward pass
        self.deaf = False
        self._plan = plan
        self._options = options
        self._meter = meter
        self._messages = messages
        self._activations = Activations(plan, options, meter)
        self._hear = entries.hook(self._on_event, "follow the forward pass", frequent=True)
        self._hear_gradient = entries.hook(self._on_gradient, "measure the gradient of an activation")
        self._thread = _Thread()
        self._taps: dict[ModuleSite, Tap] = {}
        self._attached: dict[ModuleSite, Tap] = {}
        self._armed = self._fresh = False
        self._plan_is_new = True
        self._spy = Spy(*self._channel(None))

    def _channel(self, site: ModuleSite | None) -> tuple[Any, compiled.Port]:
        port = compiled.Port(partial(self._hear, site, True), self._options.compiled == "trace")
        return partial(self._hear, site, False), port

    def arm(self) -> None:
        if not self._armed:
            self._armed = self._fresh = True
            self._follow_plan()
            self._attach(self._plan.modules)

    def disarm(self, keep_roots: bool = False) -> None:
        """Take the hooks off. The forward clock keeps those of the models themselves."""
        self._armed = False
        self._attach([site for site in self._plan.modules if keep_roots and site.is_root])
        self.end_calls()

    def end_calls(self) -> None:
        """Forget calls that never returned: an interrupt skips the hooks that would have ended them."""
        if self._thread.stack:
            self._thread.stack.clear()
            self._switch_spy(False)

    def _follow_plan(self) -> bool:
        changed, self._plan_is_new = self._plan_is_new or self._plan.refresh(), False
        if changed:
            self._taps = {}
            self._activations.prepare()
        return changed

    def _attach(self, sites: list[ModuleSite]) -> None:
        if sites or self._attached:
            compiled.make_room()
        wanted = set(sites)
        for site in [site for site in self._attached if site not in wanted]:
            tap = self._attached.pop(site)
            if (module := site.ref()) is not None:
                fittings.detach(module, tap)
        for site in sites:
            if site not in self._attached and (module := site.ref()) is not None:
                tap = self._attached[site] = self._taps[site] = self._taps.get(site) or self._tap(site)
                fittings.attach(module, tap)

    def _tap(self, site: ModuleSite) -> Tap:
        module = site.ref()
        multihead = module is not None and site.chosen and roles.is_multihead(module)
        return Tap(*self._channel(site), multihead, site.expert_layout is not None)

    def _switch_spy(self, on: bool) -> None:
        if private.SEES_FUNCTIONS:
            self._spy.switch(on)

    def _on_event(
        self, site: ModuleSite | None, in_graph: bool, what: str, values: Sequence[Any], number: float, grad: bool
    ) -> None:
        if self.deaf or not _is_real():
            return
        if private.in_backward():  # checkpointing runs the module again
            if what == "return" and site is not None and self._armed:
                self._follow_gradient(site, main_output(values[0]))
            return
        thread = self._thread
        if in_graph:
            thread.recent.ref = None  # compiled code reuses its buffers without saying so
        if site is not None and what in ("call", "enter"):
            self._enter(thread, site, values[0] if in_graph else main_input(*values), grad, in_graph)
        elif site is not None and what in ("return", "leave"):
            self._leave(thread, site, values[0], in_graph)
        elif thread.stack and thread.wanted:
            self._activations.inside(thread.stack, what, values, number)

    def _enter(self, thread: _Thread, site: ModuleSite, x: Tensor | None, grad: bool, in_graph: bool) -> None:
        if thread.stack and thread.stack[0].site is site and not in_graph and not _is_recursive(site.ref()):
            self.end_calls()
        if not thread.stack:
            site = self._begin_pass(thread, site, grad, in_graph)
        into = thread.main if _trains(grad) or not thread.training else thread.frozen
        call = Call(site, into, thread.stack[-1].child if thread.stack else None)
        thread.stack.append(call)
        if not thread.wanted:
            return
        if thread.spying and not in_graph and (module := site.ref()) is not None:
            call.fused = roles.takes_fast_path(module, x, grad)
            if call.fused:
                self._switch_spy(False)
        self._activations.entered(call, x, thread.recent)

    def _begin_pass(self, thread: _Thread, site: ModuleSite, grad: bool, in_graph: bool) -> ModuleSite:
        thread.training = _trains(grad) and self._options.clock == "optimizer"
        thread.wanted = self._armed and (thread.training or self.wants_idle)
        thread.main, thread.frozen = Partials(), Partials()
        if thread.wanted and self._fresh and not in_graph:
            # The model may have changed since the hooks went on, above all right after `watch`.
            self._fresh = False
            self.on_first_pass()
            if self._follow_plan():
                self._attach(self._plan.modules)
                site = next((each for each in self._plan.modules if each.ref() is site.ref()), site)
            for module in (each.ref() for each in self._attached):
                if module is not None:
                    fittings.go_last(module)
        shy = self._options.compiled == "skip" and self._plan.has_compiled
        thread.spying = thread.wanted and self._plan.calls_functions and not in_graph and not shy
        if thread.spying:
            self._switch_spy(True)
        return site

    def _leave(self, thread: _Thread, site: ModuleSite, output: Any, in_graph: bool) -> None:
        stack = thread.stack
        depth = len(stack) - 1
        while depth >= 0 and stack[depth].site.ref() is not site.ref():
            depth -= 1
        if depth < 0:
            return
        call = stack[depth]
        del stack[depth:]
        if thread.spying and not in_graph and (call.fused or not stack):
            self._switch_spy(bool(stack) and not any(outer.fused for outer in stack))
        if thread.wanted:
            x = output if in_graph else main_output(output)
            if x is not None:
                self._activations.returned(call, x, thread.recent)
                self._follow_gradient(site, x, in_graph)
        if stack:
            if site.kind is None and not site.repeats:  # those that pass their units on are no source of units
                stack[-1].child = site
        elif output is not None or sys.exc_info()[0] is None:  # else the forward pass raised
            self._end_pass(thread, None if in_graph else output)
            self.on_pass(site.is_root and not in_graph)

    def _end_pass(self, thread: _Thread, output: Any) -> None:
        if thread.wanted:
            thread.main.fill_from(thread.frozen)
            self.passes.add(thread.main, thread.training, _graph_nodes(output) if private.SEES_BACKWARD else ())
            thread.main, thread.frozen, thread.recent = Partials(), Partials(), Recent()

    def _follow_gradient(self, site: ModuleSite, x: Tensor | None, in_graph: bool = False) -> None:
        if "activation_gradients" not in self._options.log or not site.measured or x is None:
            return
        if in_graph:
            self._messages.say("gradients of activations are not measured inside compiled code.")
        elif x.requires_grad and not x.is_leaf:
            base = x._base
            whole = base is not None and base.requires_grad and not base.is_leaf and base.numel() == x.numel()
            # A hook on a view never fires if the view is then written in place.
            (base if whole and base is not None else x).register_hook(partial(self._hear_gradient, site.name))

    def _on_gradient(self, name: str, gradient: Tensor | None) -> None:
        x = dense(gradient)
        if x is not None and self._armed and not self.deaf:
            partials = Partials()
            self._meter.measure(partials, ACTIVATION_GRADIENT, name, scaler.unscaled(x))
            self.passes.add_used(partials)

    def report_gaps(self, partials: Partials) -> None:
        """Say what should have been seen on a sampled step, and was not."""
        if self._options.units_only:
            return
        if not partials and any(site.measured for site in self._plan.modules):
            if "activations" in self._options.log:
                self._messages.warn(
                    "no forward hook fired on a sampled step, so it has no activations. The model may run as a "
                    "CUDA graph, a traced or exported copy, or under torch.func; or watch() was given another copy."
                )
            return
        if "attention" in self._options.log:
            ran = {slot.site for slot in partials}
            seen = [slot.site for slot in partials if slot.reducer == "attention"]
            blind = [
                site.name
                for site in self._plan.modules
                if site.holds_attention and site.name in ran and not any(is_within(s, site.name) for s in seen)
            ]
            if blind:
                self._messages.say(
                    f"cannot see into the attention of {some(blind)}: a custom kernel, or a part of compiled "
                    "code that no function mode reaches. It has no attn_max_logit and no attn_entropy.",
                    topic="blind",
                )
