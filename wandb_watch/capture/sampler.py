"""The life of a step: hooks go on, optimizers take their turns, and the result is sent off."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import nn

from ..messages import Messages, some
from ..options import Options
from ..record.events import Sample, Step
from ..reduce.meter import Meter
from ..reduce.parts import Partials
from ..reduce.transfer import Transfer
from . import optimizers, private
from .clock import Clock
from .entries import Entries
from .forward import ForwardProbe
from .gradients import GradientProbe
from .outbox import Attempt, Outbox
from .peers import Peers
from .plan import Plan
from .rounds import Round
from .schedule import Schedule
from .sites import Sites
from .weights import Snapshot

_STALLED = 500  # backward passes without a step before we ask why


class Sink(Protocol):
    """Where a sampler's results go."""

    def receive(self, event: Sample | Step) -> None: ...

    def attend(self) -> None:
        """Called after every step and as a sampled one begins, as part of the watcher's own work."""

    def call_back(self) -> None:
        """Called after every step, unguarded: what it raises is the user's own."""


class Sampler:
    def __init__(
        self,
        models: Mapping[str, nn.Module],
        options: Options,
        messages: Messages,
        sink: Sink,
        is_spike: Callable[[float], bool],
    ) -> None:
        self.sites = Sites(models, options, messages)
        self.sites.refresh_parameters()
        plan = self._plan = Plan(self.sites, options, messages)
        plan.refresh(first=True)
        self.sites.warn_of_idle_patterns()
        self._options, self._messages, self._sink = options, messages, sink
        self._meter = Meter(messages)
        entries = Entries(messages)
        self._clock = Clock(self.sites)
        self._schedule = Schedule(options.log_freq, is_spike, sink.receive)
        self._outbox = Outbox(self._meter, self._schedule.judge, self._schedule.release, entries.overhead)
        self._outbox.every_step = options.sentinel
        self._forward = ForwardProbe(plan, options, self._meter, entries, messages)
        self._gradients = GradientProbe(self.sites, options, self._meter, entries, messages)
        self.peers = Peers(self.sites, options, self._meter, messages, self._outbox, self._gradients)
        self._forward.on_first_pass = self._first_pass
        self._forward.on_pass = self._pass_ended
        self._forward.on_backward = self._gradients.output_reached
        self._gradients.on_start = self._backward_started
        self._gradients.on_end = self._backward_ended
        self._round: Round | None = None
        self._early: Snapshot | None = None  # the weights before a step that no optimizer announces
        self._armed = self._closed = self._counted = self._manual = self._turn_taken = False
        self._paused = self._attempts = self._backwards = 0
        self.before_step = entries.hook(self._before_step, "measure before an optimizer step")
        self.before_scaled_step = entries.hook(self._before_scaled_step, "measure before an optimizer step")
        self.after_closure = entries.hook(self._after_closure, "follow the optimizer's closure")
        self.after_step = self._then_call_back(entries.hook(self._after_step, "finish a step"))
        self.after_scaled_step = self._then_call_back(entries.hook(self._after_scaled_step, "finish a step"))
        self.step = self._then_call_back(entries.hook(self._manual_step, "finish a step"))
        self._rearm = entries.hook(self._arm, "attach or remove hooks")
        self.flush = entries.hook(lambda: self._outbox.deliver(wait=True), "finish a step")
        self._finish = entries.hook(self._last_sample, "take the last sample")

    def _then_call_back(self, hook: Callable[..., None]) -> Callable[..., None]:
        def run(*args: Any) -> None:
            hook(*args)
            self._sink.call_back()

        return run

    def start(self) -> None:
        for name, loss in private.MISSING.items():
            self._messages.warn(f"this torch has no {name}, so {loss}.")
        if self._options.clock == "optimizer":
            optimizers.listen(self)
        self.peers.join()
        self._arm()

    @property
    def steps(self) -> int:
        """The number of steps completed."""
        return self._outbox.step + (self._round is not None and bool(self._round.state))

    def continue_at(self, step: int) -> None:
        """Make `step` the number of the next step."""
        if step != self.steps or not self._counted:
            self._counted = True
            self._close_open_round()
            self._outbox.number_all()
            if self._attempts:
                self._schedule.jump(self._outbox.settled, step)
            else:
                self._schedule.hold_back(step)
            self._outbox.settled = step
            self._rearm()

    def pause(self, paused: bool) -> None:
        self._paused += 1 if paused else -1
        self._rearm()

    def close(self) -> None:
        if not self._closed:
            optimizers.stop_listening(self)
            try:
                self._finish()
            finally:
                self._closed = True
                self._round = self._early = self._gradients.reading = None
                self._rearm()
                self.peers.close()

    def _arm(self) -> None:
        """Put the hooks in the state that the coming passes need."""
        off = self._closed or self._paused > 0
        first = not self._attempts and self._round is None  # its number is not known before its optimizer is
        current = self._round is not None and self._round.sampled
        self._armed = not off and (first or current or self._schedule.wants(self.steps))
        by_forward = self._options.clock == "forward"
        if self._armed and (self._options.wants("activations") or by_forward):
            self._forward.arm()
        else:
            self._forward.disarm(keep_roots=by_forward and not off)
        if self._armed and self._attempts:
            self.sites.refresh_parameters()
        self._gradients.track(
            self._armed and not by_forward and not self._options.units_only,
            self._options.sentinel and not (off or by_forward),
        )
        if self._armed and self._manual and self._early is None and not by_forward:
            self._snapshot_early()

    def _first_pass(self) -> None:
        self.peers.join()
        self._sink.attend()
        if self.sites.refresh_parameters(in_forward=True):
            self._gradients.rehook()

    def _pass_ended(self, of_root: bool) -> None:
        if self._options.clock == "forward":
            if of_root:
                self._manual_step()
                self._sink.call_back()
        elif self._forward.wants_idle and not self.sites.fully_sharded:
            self._snapshot_early()

    def _backward_started(self, discarded: bool) -> None:
        if discarded:
            self._forward.passes.forget_used()

    def _backward_ended(self) -> None:
        self.peers.join()
        self._forward.wants_idle = False
        self._forward.passes.backward_ended()
        self._snapshot_early()
        self._backwards += 1
        if self._backwards == _STALLED and not self._attempts:
            self._messages.warn(
                f"{_STALLED} backward passes have gone by, and no torch optimizer has stepped the watched "
                "parameters. Check that the optimizer was made from this model; if you update them yourself, "
                "call watcher.step() after each update."
            )

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.sites, self._options, self._meter, self._messages)

    def _snapshot_early(self) -> None:
        if self._armed and self._early is None and self._round is None and not self._clock.has_optimizer:
            self._early = self._snapshot()
            self._early.remember(None)

    def _before_scaled_step(self, optimizer: Any) -> None:
        self._turn_taken = False
        if (names := self._clock.parameters_of(optimizer)) is not None:
            self._gradients.ensure(names)  # while the loss scale is still known

    def _after_scaled_step(self, optimizer: Any) -> None:
        if not self._turn_taken and (names := self._clock.parameters_of(optimizer)) is not None:
            self._end_turn(self._begin_turn(names, optimizer, skipped=True), names, optimizer, skipped=True)

    def _before_step(self, optimizer: Any, has_closure: bool) -> None:
        if not self.sites.models:
            self._sink.attend()
        elif self._clock.begin(optimizer):
            self._forward.deaf = self._gradients.deaf = False
            self._begin_turn(self._clock.names, optimizer)
            if not has_closure:
                self._gradients.ensure(self._clock.names)

    def _after_closure(self, optimizer: Any) -> None:
        """Of LBFGS's evaluations, only the first is at the weights before the step."""
        if self._round is not None and self._clock.parameters_of(optimizer):
            self._gradients.ensure(self._clock.names)
            self._forward.deaf = self._gradients.deaf = True

    def _after_step(self, optimizer: Any) -> None:
        if self._clock.end() and self._round is not None:
            self._turn_taken = True
            self._forward.deaf = self._gradients.deaf = False
            with self._messages.guard("read the gradients"):
                self._gradients.ensure(self._clock.names)
            self._end_turn(self._round, self._clock.names, optimizer)

    def _begin_turn(self, names: set[str], optimizer: Any, skipped: bool = False) -> Round:
        self.peers.join()
        if self._round is not None and self._round.stepped & names:
            self._close_open_round()
        self._early = None
        if not self._attempts and not self._counted:
            self._outbox.settled = max(self._outbox.settled, optimizers.steps_taken(optimizer))
            self._schedule.hold_back(self._outbox.settled)
        current = self._round = self._round or self._new_round()
        if current.sampled:
            current.snapshot = current.snapshot or self._snapshot()
            if not skipped:
                current.snapshot.remember(names)
        return current

    def _new_round(self) -> Round:
        return Round(self._armed and self._schedule.take(self._outbox.step, first=not self._attempts))

    def _end_turn(self, current: Round, names: set[str], optimizer: Any, skipped: bool = False) -> None:
        try:
            current.take_gradients(self._gradients.reading, names)
            current.note(optimizer, skipped)
            self._forward.end_calls()
            current.seen.merge(self._forward.passes.take())
            if current.snapshot is not None:
                with self._messages.guard("measure the updates"):
                    current.snapshot.compare(optimizer)
            if optimizer is None or self._clock.completes(current.stepped, first=not self._attempts):
                self._close_open_round()
        finally:
            self._arm()
        self._sink.attend()

    def _manual_step(self) -> None:
        if self._closed:
            return
        self._close_open_round()
        self._manual = True
        current = self._round = self._new_round()
        if current.sampled:
            current.snapshot = self._early or self._snapshot()
        self._early = None
        self._gradients.ensure(None)
        self._end_turn(current, {site.name for site in self.sites.parameters}, None)

    def _close_open_round(self) -> None:
        current, self._round = self._round, None
        if current is None or not current.state:
            return
        self._attempts += 1
        attempt = Attempt(Transfer(Partials()), self.sites.parameters, False, False, not self._gradients.late)
        try:
            activations = current.seen.best() if current.sampled else Partials()
            absent = self._clock.absent_from(current.stepped)
            current.leave_out(absent)
            if current.sampled:
                self._forward.report_gaps(activations)
                attempt.facts = self._facts(current, absent)
            attempt.transfer = Transfer(current.partials(self.sites.parameters, activations))
            attempt.sampled, attempt.uncertain = current.sampled, current.uncertain
        finally:  # the step counts, even if its measurements are lost
            self.peers.share(attempt, self._attempts)
            self._outbox.push(attempt)
        # Whether a fused optimizer skipped is read without waiting, unless the next sample hangs on it.
        if self._outbox.uncertain and (current.sampled or self._schedule.is_due(self._outbox.step)):
            self._outbox.number_all()
        self._outbox.deliver()

    def _facts(self, current: Round, absent: set[str]) -> dict[str, list[str]]:
        if missed := self._clock.always_missed(absent):
            self._messages.say(
                f"the optimizer of {some(sorted(missed))} steps less often than the others, and never on a sampled "
                "step. Choose a log_freq that shares no factor with its period.",
                topic="missed",
            )
        facts = current.facts(self.sites, absent)
        return {**facts, "vocabulary": self._plan.vocabulary} if self._plan.vocabulary else facts

    def _last_sample(self) -> None:
        self._close_open_round()
        if not self._attempts and self._armed:  # the clock never moved
            current = Round(True, seen=self._forward.passes.take())
            current.take_gradients(self._gradients.reading, set())
            if current.gradients or current.seen.best():
                current.snapshot = self._early or self._snapshot()
                current.note(None, False)
                self._round, self._outbox.every_step = current, False
                self._close_open_round()
        self._outbox.deliver(wait=True)
        self._schedule.release_reserve()
