"""Hearing every backward pass, optimizer step and gradient scaler in the process.

Optimizers have global hooks. The rest has none, so while anyone listens, the call that starts a backward pass
is wrapped, and so are `scale` and `step` of every kind of `GradScaler`, and the steps of engines.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._compat import engines, pytorch
from ..model.tensors import tensors_in
from .boundary import is_capturing


@dataclass(eq=False)
class Backward:
    """One call of `backward` or of `torch.autograd.grad`."""

    outputs: Sequence[Any]
    accumulates: bool  # into `.grad`
    scale: Tensor | None = None  # the loss scale in its gradients, once the pass has gone through the scaled loss
    failed: bool = False
    notes: dict[Any, Any] = field(default_factory=dict)  # what each listener keeps from its start to its end


@dataclass
class OptimizerStep:
    """One call of `step`, or one that a gradient scaler skipped."""

    optimizer: Any
    has_closure: bool = False
    scaler: Any = None  # the one that called it
    # Of an engine's step: the engine, its rates before its scheduler moves them, and whether it was skipped.
    engine: Any = None
    rates: list[Any] | None = None
    skipped: bool = False
    scale: Tensor | None = None  # that the gradients still hold

    def __post_init__(self) -> None:
        self.scale = getattr(self.optimizer, "grad_scale", None)  # a fused optimizer unscales in its kernel


class Listener(Protocol):
    def hear(self, what: str, call: Any) -> None:
        """`what` is backward_starts or _ends, schedule_starts or _ends, step_starts or _ends, closure_ends or "
        "step_skipped."""


class _Thread(threading.local):
    scaler: Any = None  # the one whose `step` is under way
    steps = 0
    in_engine = False  # DeepSpeed calls its optimizer once for each group, and that is no step
    traced_scale: Any = None  # the scaler of a loss that was scaled in compiled code, where no hook can be put


_thread = _Thread()
_listeners: list[Listener] = []
_handles: list[Any] = []
_wrapped: list[tuple[Any, str, Any]] = []
_running: dict[int, Backward] = {}  # by the thread that called it, since a device runs hooks on a thread of its own
_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__


def steps_under_way() -> int:
    """How many calls of `Optimizer.step` this thread is in. The stack knows, even after an exception."""
    count, frame = 0, inspect.currentframe()
    while frame is not None:
        count += frame.f_code.co_name == _STEP_CODE.co_name and frame.f_code.co_filename == _STEP_CODE.co_filename
        frame = frame.f_back
    return count


@pytorch.never_entered
def _tell(what: str, call: Any) -> None:
    for listener in tuple(_listeners):
        listener.hear(what, call)


@pytorch.never_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _thread.in_engine:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    call = OptimizerStep(optimizer, closure is not None, _thread.scaler)
    _tell("step_starts", call)
    if closure is None or not isinstance(optimizer, torch.optim.LBFGS):
        return None

    def evaluate() -> Any:
        loss = closure()
        _tell("closure_ends", call)
        return loss

    return args[:1], {**kwargs, "closure": evaluate}


@pytorch.never_compiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _thread.steps += 1
    if not _thread.in_engine:
        _tell("step_ends", OptimizerStep(optimizer, False, _thread.scaler))


@pytorch.never_entered
def _backward_starts(outputs: Sequence[Any], accumulates: bool) -> Backward | None:
    if pytorch.in_backward() or pytorch.in_functorch():  # reentrant checkpointing runs passes inside the real one
        return None
    call = _running[threading.get_ident()] = Backward(outputs, accumulates)
    if _thread.traced_scale is not None and not is_capturing():
        call.scale, _thread.traced_scale = pytorch.loss_scale_of(_thread.traced_scale), None
    _tell("backward_starts", call)
    return call


def _hearing_backward(original: Any) -> Any:
    @pytorch.only_inlined
    def run(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        call = _backward_starts(outputs, kwargs.get("accumulate_grad", True))
        if call is None:
            return original(outputs, *args, **kwargs)
        try:
            return original(outputs, *args, **kwargs)
        except BaseException:
            call.failed = True
            raise
        finally:
            _running.pop(threading.get_ident(), None)
            _tell("backward_ends", call)

    return run


@pytorch.never_entered
def _mark_scaled(scaler: Any, outputs: Any) -> None:
    """The scale belongs to the backward passes that go through these outputs, and to no other."""
    scale, thread = pytorch.loss_scale_of(scaler), threading.get_ident()

    @pytorch.never_entered
    def reached(gradients: Any) -> None:
        if call := _running.get(thread):
            call.scale = scale

    for output in tensors_in(outputs):
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(reached)


def _hearing_scale(original: Any) -> Any:
    @pytorch.only_inlined
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled() and torch.compiler.is_dynamo_compiling():
            _thread.traced_scale = self
        elif self.is_enabled() and not is_capturing():
            _mark_scaled(self, scaled)
        return scaled

    return scale


def _hearing_skips(original: Any) -> Any:
    """A skipped step runs no optimizer hook, so nothing else shows it."""

    @pytorch.only_inlined
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled() or _thread.scaler is not None:
            return original(self, optimizer, *args, **kwargs)
        _thread.scaler, steps = self, _thread.steps
        try:
            result = original(self, optimizer, *args, **kwargs)
        finally:
            _thread.scaler = None
        if _thread.steps == steps and not _thread.in_engine:
            _tell("step_skipped", OptimizerStep(optimizer, False, self))
        return result

    return step


def _hearing_deepspeed(original: Any) -> Any:
    def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = engine.basic_optimizer
        call = OptimizerStep(optimizer, engine=engine, rates=[group.get("lr") for group in optimizer.param_groups])
        _tell("step_starts", call)
        _thread.in_engine = True
        try:
            result = original(engine, *args, **kwargs)
        finally:
            _thread.in_engine = False
        call.skipped = not engine.was_step_applied()
        _tell("step_ends", call)
        return result

    return step


def _hearing_schedule(original: Any) -> Any:
    def step(schedule: Any, *args: Any, **kwargs: Any) -> Any:
        _tell("schedule_starts", schedule)
        result = original(schedule, *args, **kwargs)
        _tell("schedule_ends", schedule)
        return result

    return step


def hear_engines() -> None:
    """Those that have been imported by now."""
    for kind in engines.deepspeed_classes() if _listeners else ():
        _wrap(kind, engines.DEEPSPEED_STEP, _hearing_deepspeed)
    for kind in engines.schedule_classes() if _listeners else ():
        _wrap(kind, "step", _hearing_schedule)


def _wrap(owner: Any, name: str, hearing: Callable[[Any], Any]) -> None:
    if name in vars(owner) and not any(each[:2] == (owner, name) for each in _wrapped):
        original = vars(owner)[name]
        _wrapped.append((owner, name, functools.wraps(original)(hearing(original))))
        setattr(*_wrapped[-1])


def _wrap_scaler(kind: Any) -> None:
    _wrap(kind, "scale", _hearing_scale)
    _wrap(kind, "step", _hearing_skips)
    for subclass in kind.__subclasses__():
        _wrap_scaler(subclass)


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    if not _handles:
        _handles.extend(
            [register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step)]
        )
    if not _wrapped:
        if pytorch.SEES_BACKWARD:
            _wrap(torch.autograd, pytorch.RUN_BACKWARD, _hearing_backward)
        _wrap_scaler(torch.amp.GradScaler)
        torch.amp.GradScaler.__init_subclass__ = classmethod(_wrap_scaler)  # type: ignore  # those imported later
    hear_engines()


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if _listeners:
        return
    if _wrapped:
        del torch.amp.GradScaler.__init_subclass__
    while _wrapped:
        owner, name, wrapper = _wrapped.pop()
        if vars(owner)[name] is wrapper:  # unless someone has wrapped it since
            setattr(owner, name, wrapper.__wrapped__)
    while _handles and not steps_under_way():  # torch is iterating over its hooks then; ours stay, and do nothing
        _handles.pop().remove()
