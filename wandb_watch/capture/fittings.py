"""Putting hooks on a module so that compiled code sees them, and copies and pickles do not."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from . import private, roles

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_COPIERS = ("__deepcopy__", "_replicate_for_data_parallel")


class Hooks(Protocol):
    def before(self, module: nn.Module, args: Any, kwargs: Any = None) -> None: ...

    def after(self, module: nn.Module, args: Any, *rest: Any) -> None: ...

    def methods(self, module: nn.Module) -> dict[str, Callable[..., Any]]:
        """Methods to put in the place of the module's own."""


class _Fitting:
    """All that we have on one module. It lives there as `__reduce_ex__`, which pickle and copy call."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.hooks: list[Hooks] = []
        self._attributes: dict[str, Any] = {}
        self._installed = 0

    def install(self, module: nn.Module) -> None:
        attributes: dict[str, Any] = {"__reduce_ex__": self}
        # Compiled code is guarded on hook ids, so ours are the same on every module and every sample.
        for key, hooks in enumerate(self.hooks, 1):
            for table, entry in zip(_HOOK_TABLES, (hooks.before, hooks.after, True, True, True), strict=True):
                getattr(module, table)[-key] = entry
            attributes.update(hooks.methods(module))
        self._installed = len(self.hooks)
        if not isinstance(module, torch.jit.ScriptModule):
            # Code that is already compiled ignores new hooks, but it does notice an instance's `forward`.
            layer = isinstance(module, nn.TransformerEncoderLayer)
            attributes["forward"] = _keeping_fast_path(module.forward) if layer else module.forward
            attributes.update({name: self._copier(name) for name in _COPIERS if hasattr(type(module), name)})
        self._attributes = {name: value for name, value in attributes.items() if name not in module.__dict__}
        module.__dict__.update(self._attributes)

    def remove(self, module: nn.Module) -> None:
        for key in range(1, self._installed + 1):
            for table in _HOOK_TABLES:
                getattr(module, table).pop(-key, None)
        for name, value in self._attributes.items():
            if module.__dict__.get(name) is value:  # unless someone has wrapped it since
                del module.__dict__[name]
        self._attributes, self._installed = {}, 0

    def __call__(self, protocol: int) -> Any:
        module = self.module()
        assert module is not None
        with lifted([module]):
            reduced: Any = module.__reduce_ex__(protocol)
            maker, args, *rest = reduced
            return (maker, tuple(map(_own_tables, args)), *map(_own_tables, rest))

    def _copier(self, name: str) -> Callable[..., Any]:
        def copy(*args: Any) -> Any:
            module = self.module()
            assert module is not None
            with lifted([module]):
                return getattr(module, name)(*args)

        return copy


def _own_tables(state: Any) -> Any:
    """A module's state with copies of the hook tables, into which our hooks are about to return."""
    if not isinstance(state, dict):
        return state
    return {name: value.copy() if name in _HOOK_TABLES else value for name, value in state.items()}


def _fitting(module: nn.Module) -> _Fitting | None:
    found = module.__dict__.get("__reduce_ex__")
    return found if isinstance(found, _Fitting) else None


@contextmanager
def lifted(modules: Any) -> Iterator[None]:
    """Take everything of ours off these modules for the time of the block."""
    fitted = [(module, fitting) for module in modules if (fitting := _fitting(module))]
    for module, fitting in fitted:
        fitting.remove(module)
    try:
        yield
    finally:
        for module, fitting in fitted:
            fitting.install(module)


def _keeping_fast_path(forward: Any) -> Callable[..., Any]:
    """An encoder layer leaves its fused kernel if it finds a hook inside, which would change its output."""

    @private.only_inlined
    def run(*args: Any, **kwargs: Any) -> Any:
        layer = getattr(forward, "__self__", None)
        if torch.compiler.is_dynamo_compiling() or layer is None:
            return forward(*args, **kwargs)
        if not roles.takes_fast_path(layer, args[0] if args else kwargs.get("src"), torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        with lifted(layer.modules()):
            return forward(*args, **kwargs)

    return run


def go_last(module: nn.Module) -> None:
    """Put our hooks after any that were added since, so that they see what the module is given and gives."""
    fitting = _fitting(module)
    if fitting is not None and max(len(module._forward_hooks), len(module._forward_pre_hooks)) > len(fitting.hooks):
        fitting.remove(module)
        fitting.install(module)


def attach(module: nn.Module, hooks: Hooks) -> None:
    fitting = _fitting(module) or _Fitting(module)
    fitting.remove(module)
    fitting.hooks.append(hooks)
    fitting.install(module)


def detach(module: nn.Module, hooks: Hooks) -> None:
    fitting = _fitting(module)
    if fitting is not None and hooks in fitting.hooks:
        fitting.remove(module)
        fitting.hooks.remove(hooks)
        if fitting.hooks:
            fitting.install(module)
