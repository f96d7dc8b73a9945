"""The private W&B names that we rely on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def call_before_finish(run: Any, function: Callable[[], None]) -> bool:
    """Have `function` called while `run` can still log. W&B has no public hook for that."""
    try:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        run._teardown_hooks.append(TeardownHook(function, TeardownStage.EARLY))
    except (ImportError, AttributeError):
        return False
    return True


def is_finished(run: Any) -> bool:
    return bool(getattr(run, "_is_finished", False))


def commits_made(run: Any) -> int | None:
    """A local count that moves whenever a row may have been committed; `run.step` is a round trip."""
    return getattr(run, "_local_step", None)


def message_type() -> Any:
    """The class of the messages in a run file."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    return Record


def name_view(view: Any, name: str) -> None:
    """Fix the address of a workspace view. The public way is a random name, and so a duplicate each time."""
    view._internal_name = name
