"""Measuring for the coordinate check: the mean absolute value of outputs, parameters and their changes."""

from __future__ import annotations

import difflib
import functools
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..capture import compiled, fittings, private, roles
from ..capture.entries import Entries, unobserved
from ..capture.sites import Node, ParameterSite, Sites
from ..capture.taps import Tap
from ..capture.tensors import dense, local, main_output
from ..messages import Messages
from ..options import Options, matches
from ..record.keys import parent_of
from ..reduce.memory import blocks, flat, real
from ..reduce.meter import Meter
from ..reduce.parts import FAILED, Part, Partials, Reducer, Sum, wide_dtype
from ..reduce.transfer import Transfer

Multiplier = Callable[[], Any]  # read at each use, since a schedule may move it

_UNSCALED = "_unscaled"
_LAYERS = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.Embedding, nn.EmbeddingBag)


class Size(NamedTuple):
    """One row of coordinate data."""

    l1: float
    module: str
    type: str
    t: int


def _absolute(x: Tensor, factor: Any = 1.0) -> dict[str, Part]:
    wide = wide_dtype(x.device)
    factor = factor.detach().reshape(()).to(x.device) if isinstance(factor, Tensor) else factor
    sums = [block.abs().sum(dtype=wide) * abs(factor) for block in blocks(flat(real(x)))]
    return {"sum": Sum(*sums), "count": Sum(x.numel())}


_OUT, _PARAM, _DELTA = (
    Reducer(name, _absolute, lambda totals: totals["sum"] / totals["count"], on)
    for name, on in (("out", "activations"), ("param", "parameters"), ("delta", "updates"))
)


def attribute_of(model: nn.Module, path: str) -> Multiplier:
    """The multiplier that `model` holds under a dotted attribute name, such as `hparams.output_mult`."""

    def read() -> Any:
        return functools.reduce(getattr, path.split("."), roles.unwrap(model)[0])

    try:
        read()
    except AttributeError:
        raise ValueError(f"{type(model).__name__} has no attribute {path!r} to take a multiplier from.") from None
    return read


def _own_multiplier(module: nn.Module | None, attribute: str) -> Any:
    """`NAME_multiplier`, if `attribute` is the `NAME_unscaled` beside it."""
    if not attribute.endswith(_UNSCALED):
        return None
    return getattr(module, f"{attribute.removesuffix(_UNSCALED)}_multiplier", None)


def _layer_name(node: Node) -> str | None:
    """The name under which the module's output is recorded, if it is a layer."""
    module = node.module
    if roles.is_multihead(module):  # it never calls its out_proj, whose output it returns
        return f"{node.name}.out_proj" if node.parent else "out_proj"
    # Conv1D is the linear layer of Hugging Face's GPT-2.
    if isinstance(module, _LAYERS) or type(module).__name__ == "Conv1D":
        return node.name
    scaled = (p for name, p in module._parameters.items() if _own_multiplier(module, name) is not None)
    return node.name if any(p is not None and p.ndim > 1 for p in scaled) else None


class SizeRecorder:
    """Call `listen(True)` before each forward pass, and `end_step` after the optimizer's step."""

    def __init__(self, model: nn.Module, multipliers: Mapping[str, Multiplier], messages: Messages) -> None:
        self._sites = Sites({"": model}, Options(), messages)
        self._meter = Meter(messages)
        self._hear = Entries(messages).hook(self._on_event, "measure a layer's output")
        nodes = [node for node in self._sites.walk() if node.reachable]
        self._multipliers = _assigned(multipliers, [node.name for node in nodes])
        self._taps = [(node.module, self._tap(name)) for node in nodes if (name := _layer_name(node))]
        self._listening = False
        self._partials = Partials()
        self._before: dict[str, Tensor] | None = None
        self._sent: deque[tuple[int, Transfer]] = deque()

    def listen(self, on: bool) -> None:
        """Put the hooks on, or take them off. The first call of a step also keeps the weights as they are."""
        if on and self._before is None:
            self._before = unobserved(lambda: dict(self._effective()))
        if on != self._listening:
            self._listening = on
            compiled.make_room()
            for module, tap in self._taps:
                (fittings.attach if on else fittings.detach)(module, tap)

    def end_step(self, t: int) -> None:
        """Measure what the step changed, and send the whole step to the host."""
        self.listen(False)
        before, self._before = self._before or {}, None
        unobserved(self._measure_parameters, before)
        partials, self._partials = self._partials, Partials()
        self._sent.append((t, unobserved(Transfer, partials)))

    def take(self, wait: bool = True) -> list[Size]:
        """The rows of the steps that have ended; without `wait`, only of those that have reached the host."""
        rows = []
        while self._sent and (wait or self._sent[0][1].ready()):
            t, transfer = self._sent.popleft()
            for slot, fields in transfer.totals().items():
                if FAILED not in fields:
                    finish = self._meter.reducers[slot.on, slot.reducer].finish
                    value = finish(fields)
                    rows.append(Size(float(value), slot.site, slot.reducer, t))
        return rows

    def _tap(self, name: str) -> Tap:
        hear = functools.partial(self._hear, name)
        return Tap(hear, compiled.Port(hear, True), multihead=False, gated=False)

    def _on_event(self, name: str, what: str, values: Sequence[Any], number: float, grad: bool) -> None:
        # Checkpointing runs a layer again in the backward pass.
        if what in ("return", "leave") and not private.in_backward():
            x = dense(main_output(values[0]))
            if x is not None:
                self._meter.measure(self._partials, _OUT, name, x, self._multiplier(name))

    def _multiplier(self, layer: str) -> Any:
        return self._multipliers[layer]() if layer in self._multipliers else 1.0

    def _effective(self) -> Iterator[tuple[str, Tensor]]:
        """A copy of each parameter at the size at which the model uses it."""
        self._sites.refresh_parameters()
        for site in self._sites.parameters:
            x = None if (parameter := site.get()) is None else local(parameter)
            if x is not None and x.numel() and x.layout == torch.strided:
                yield self._scaled(site, x.to(torch.promote_types(x.dtype, torch.float32), copy=True))

    def _scaled(self, site: ParameterSite, x: Tensor) -> tuple[str, Tensor]:
        own = _own_multiplier(site.owner(), site.attribute)
        for factor in (1.0 if own is None else own, self._multiplier(parent_of(site.name))):
            x = x * (factor.to(x.device) if isinstance(factor, Tensor) else factor)
        return site.name if own is None else site.name.removesuffix(_UNSCALED), x

    def _measure_parameters(self, before: dict[str, Tensor]) -> None:
        for name, old in before.items():
            self._meter.measure(self._partials, _PARAM, name, old)
        for name, new in self._effective():
            if name in before and before[name].shape == new.shape:
                self._meter.measure(self._partials, _DELTA, name, new.sub_(before.pop(name)))


def _assigned(multipliers: Mapping[str, Multiplier], names: list[str]) -> dict[str, Multiplier]:
    """The multiplier of each module that a name or glob selects."""
    found = {}
    for pattern, multiplier in multipliers.items():
        chosen = [name for name in names if matches(name, pattern)]
        if not chosen:
            near = ", ".join(difflib.get_close_matches(pattern, names, n=3, cutoff=0))
            raise ValueError(f"There is a multiplier for {pattern!r}, but no such layer. Near names: {near}.")
        value = multiplier()
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)):
            raise TypeError(f"The multiplier of {pattern!r} must be one number; got {value!r}.")
        found.update(dict.fromkeys(chosen, multiplier))
    return found
