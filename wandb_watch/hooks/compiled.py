"""Getting tensors out of compiled code.

A traced hook puts one opaque operator in the graph. At run time that operator hands its tensors to the
same Python code that an eager hook calls, so no statistic is ever traced or compiled.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import pytorch
from ..model.tensors import is_dtensor

Receiver = Callable[[str, Sequence[Tensor | None], float, bool], None]

_ports: weakref.WeakValueDictionary[int, Port] = weakref.WeakValueDictionary()
_raised_limits: dict[str, int] = {}


_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # new in torch 2.7


def _cpu_cell() -> Tensor:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return _cpu_cell()
    return torch.empty(1, dtype=torch.int8, device="cpu")


# Every call claims to write to this, which keeps the calls in the graph and in their order.
_ORDER = _cpu_cell()


def _receive(order: Tensor, address: Tensor, what: str, tensors: Any, number: float, grad: bool) -> None:
    port = _ports.get(address.data_ptr())
    if port is not None:
        port.receiver(what, tensors, number, grad)


_library = torch.library.Library("wandb_watch", "FRAGMENT")
_library.define(
    "send(Tensor(a!) order, Tensor address, str what, Tensor?[] tensors, float number, bool grad) -> ()",
    tags=[tag for tag in [getattr(torch.Tag, "cudagraph_unsafe", None)] if tag is not None],
)
_library.impl("send", _receive, "CompositeExplicitAutograd")
torch.library.register_fake("wandb_watch::send", lambda *args: None, lib=_library)
_send = torch.ops.wandb_watch.send.default


class Port:
    """Where traced code sends tensors. It is found by a tensor, so equal blocks share one graph."""

    def __init__(self, receiver: Receiver, open_to_graphs: bool) -> None:
        self.receiver = receiver
        self.open_to_graphs = open_to_graphs
        self.address = _cpu_cell()
        _ports[self.address.data_ptr()] = self

    def trace(self, what: str, tensors: Sequence[Any], number: float = 0.0) -> None:
        """While torch.compile traces: put the call in the graph."""
        if self.open_to_graphs and not _is_exporting() and not pytorch.in_functorch():
            _send(_ORDER, self.address, what, [_plain(x) for x in tensors], number, torch.is_grad_enabled())


def _plain(x: Any) -> Tensor | None:
    if isinstance(x, Tensor) and x.layout == torch.jagged:
        x = x.values()
    if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
        return None
    if type(x) is Tensor or type(x) is torch.nn.Parameter:
        return x.detach()
    if is_dtensor(x) and not any(place.is_partial() for place in x.placements):  # type: ignore[attr-defined]
        return x.to_local().detach()  # type: ignore[attr-defined]
    return None


def make_room() -> None:
    """Double torch.compile's recompile limits, since each of the user's graphs gains a watched twin.

    They stay raised, as the twins stay in the cache.
    """
    if (config := pytorch.compiler_config(only_if_used=True)) is None:
        return
    for names in (
        ("recompile_limit", "cache_size_limit"),
        ("accumulated_recompile_limit", "accumulated_cache_size_limit"),
    ):
        name = next((name for name in names if hasattr(config, name)), None)
        if name is not None and getattr(config, name) != _raised_limits.get(name):
            _raised_limits[name] = 2 * getattr(config, name)
            setattr(config, name, _raised_limits[name])
