"""The private PyTorch names that we rely on, each with what is lost if a release moves it."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

MISSING: dict[str, str] = {}


def _find(path: str, without_it: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING[path.replace(":", ".")] = without_it
        return fallback


_LATE = "gradients are read at the optimizer step, after any clipping"
_MODES = "attention, functional activations and expert load are not measured"
_SLOWER = "a sampled step takes a little longer"
_CHECKPOINTS = "activations under reentrant or selective checkpointing may be missing"

graph_task_id = _find("torch:_C._current_graph_task_id", f"{_LATE}, and recomputed activations count twice")
queue_callback = _find("torch.autograd:Variable._execution_engine.queue_callback", _LATE)
autograd_node = _find("torch:_C._current_autograd_node", "reentrant checkpointing costs more", lambda: None)
forward_grad_enabled = _find("torch:_C._is_fwd_grad_enabled", _CHECKPOINTS, lambda: True)
dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", _CHECKPOINTS, lambda: 1)
no_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", _CHECKPOINTS, nullcontext)
in_functorch = _find("torch:_C._are_functorch_transforms_active", "torch.func calls may warn", lambda: False)
no_function_modes = _find("torch:_C.DisableTorchFunction", _MODES, nullcontext)
function_modes = _find("torch.overrides:_get_current_function_mode_stack", _MODES)
no_autocast = _find("torch:_C._DisableAutocast", "attention is measured in autocast's precision", nullcontext)
_any_autocast = _find("torch:_C._is_any_autocast_enabled", _SLOWER, lambda: True)
set_grad_enabled = _find("torch:_C._set_grad_enabled", _SLOWER, torch.set_grad_enabled)
_has_level = _find("torch.autograd.forward_ad:_current_level", _SLOWER) is not None
default_store = _find("torch.distributed.distributed_c10d:_get_default_store", "ranks are not merged")
_disable_dynamo = _find("torch:_disable_dynamo", "watch() takes longer to return", torch.compiler.disable)
_frames = _find("torch:_C._dynamo.eval_frame", "compiled models get a few more graphs")

SEES_BACKWARD = graph_task_id is not None and queue_callback is not None
SEES_FUNCTIONS = function_modes is not None and no_function_modes is not nullcontext

may_autocast = (lambda: True) if torch.backends.mps.is_built() else _any_autocast  # which overlooks MPS


def in_backward() -> bool:
    return graph_task_id is not None and graph_task_id() != -1


def in_forward_ad() -> bool:
    return not _has_level or forward_ad._current_level >= 0


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, run eagerly with all that it calls, even inside a compiled region."""
    return _disable_dynamo(function)


def _skip(function: Any, with_callees: bool) -> bool:
    """Have torch.compile pass over `function` when it is called. False if this torch cannot."""
    if not hasattr(_frames, "set_code_exec_strategy"):
        return False
    action = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if with_callees else action.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return True


def never_entered(function: Any) -> Callable[..., Any]:
    """A quicker `never_compiled`, for the hooks of every module and parameter: it marks, and does not wrap."""
    if not _skip(function, with_callees=True):
        return never_compiled(function)
    function._torchdynamo_disable = True  # a caller that is being traced breaks its graph there
    return function


def only_inlined(function: Any) -> Any:
    """Let torch.compile trace `function` as part of its caller, but never as a graph of its own."""
    if not _skip(function, with_callees=False) and hasattr(_frames, "skip_code"):
        _frames.skip_code(function.__code__)
    return function
