"""How control passes from the user's job into the watcher."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from ..messages import Messages
from . import private


def unobserved(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` out of sight of autograd, autocast and the user's modes.

    Selective checkpointing, for one, fails if it sees an operation in one pass and not in the other.
    """
    with private.no_function_modes():
        if private.dispatch_modes():
            with private.no_dispatch_modes():
                return _plainly(function, args)
        return _plainly(function, args)


def _plainly(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    # A hook finds the caches cold, and `torch.no_grad` then costs more than most statistics.
    grad = torch.is_grad_enabled()
    try:
        private.set_grad_enabled(False)
        if not private.may_autocast():
            return function(*args)
        with private.no_autocast():
            return function(*args)
    finally:
        private.set_grad_enabled(grad)


class Entries:
    """Makes hooks that are unobserved, never compiled, timed, and unable to fail."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._spent = 0.0
        self._since = self._entered = perf_counter()

    def hook(self, function: Callable[..., Any], what: str, frequent: bool = False) -> Callable[..., Any]:
        """`function` as a hook. `what` completes "could not ..." if it fails."""

        def run(*args: Any) -> Any:
            start = self._entered = perf_counter()
            try:
                return unobserved(function, *args)
            except Exception as error:
                self._messages.failed(what, error)
                return None
            finally:
                self._spent += perf_counter() - max(start, self._since)

        return private.never_entered(run) if frequent else private.never_compiled(run)

    def overhead(self) -> float:
        """The share of the time since the last call that was spent in hooks, the one that calls this included."""
        now = perf_counter()
        share = (self._spent + now - max(self._entered, self._since)) / max(now - self._since, 1e-9)
        self._spent, self._since = 0.0, now
        return min(share, 1.0)
