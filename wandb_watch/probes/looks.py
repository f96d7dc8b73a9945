"""One-off looks at a model, for a terminal or a notebook. Each gives a flat dict that `wandb.log` takes."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture import fittings, private, roles
from ..capture.entries import Entries, unobserved
from ..capture.gradients import local_gradients
from ..capture.sites import Node, ParameterSite, Sites
from ..capture.tensors import dense, local, main_input, main_output
from ..messages import Messages, printable, some
from ..options import Options, strings
from ..record.keys import make_key, parse_key
from ..reduce import moments
from ..reduce.memory import real
from ..reduce.meter import Meter
from ..reduce.parts import Part, Partials, Reducer, Sum, Value
from ..reduce.sequences import HALVES
from ..reduce.spectrum import SPECTRUM, singular_values
from ..reduce.transfer import Transfer
from ..terminal import print_table

Table = dict[str, dict[str, float]]  # by site, then by statistic

_SIZES = ("mean", "std", "norm")
_TOP = 3  # singular values shown


def _moments(x: Tensor) -> dict[str, Part]:
    stored = real(x)  # a sparse tensor's zeros count, though it stores none
    return {**moments.moments(stored if stored.numel() else stored.new_zeros(1)), "count": Sum(x.numel())}


def _picking(reducer: Reducer, prefix: str, *names: str) -> Reducer:
    """`reducer` with only some of its statistics, and `prefix` before each."""

    def finish(totals: Mapping[str, Value]) -> dict[str, Value]:
        values = reducer.finish(totals)
        return {prefix + name: values[name] for name in names}

    return replace(reducer, name=f"{reducer.name} {prefix}", finish=finish)


def _finish_spectrum(totals: Mapping[str, Value]) -> dict[str, Value]:
    leading = {f"singular{i or ''}": value for i, value in enumerate(singular_values(totals)[:_TOP])}
    return {**SPECTRUM.finish(totals), **leading}


_MOMENTS = Reducer("moments", _moments, moments.describe)
_INPUT = (_picking(_MOMENTS, "", "mean", "std"), HALVES)
_OUTPUT = (_picking(_MOMENTS, "out", "mean", "std"), _picking(HALVES, "out", "norml", "normr"))
_SPECTRUM = replace(SPECTRUM, finish=_finish_spectrum)


class _Look:
    """Measurements of one model, which stay on their device until `table` reads them all at once."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
        self.messages = Messages()
        self.sites = Sites({"": model}, Options(), self.messages)
        self.sites.refresh_parameters()
        self._meter = Meter(self.messages)
        self._partials = Partials()

    def measure(self, reducer: Reducer, site: str, x: Tensor) -> None:
        unobserved(self._meter.measure, self._partials, reducer, site, x)

    def table(self) -> Table:
        table: Table = {}
        for key, value in self._meter.sample(0, unobserved(Transfer, self._partials).totals()).values.items():
            statistic, site, _ = parse_key(key)
            if statistic != "watch":
                table.setdefault(site, {})[statistic] = value
        return table

    def parameters(self) -> list[ParameterSite]:
        if self.sites.foreign:
            raise ValueError(f"{self.sites.foreign} keeps weights and gradients where they cannot be read rightly.")
        if any(site.shards > 1 for site in self.sites.parameters):
            self.messages.say("of a sharded parameter, the figures are those of this rank's shard.")
        return self.sites.parameters


def _flat(section: str, table: Table, statistics: Iterable[str]) -> dict[str, float]:
    """`section/statistic/site`."""
    wanted = tuple(statistics)
    return {f"{section}/{make_key(s, site)}": row[s] for site, row in table.items() for s in wanted if s in row}


def _shape(site: ParameterSite) -> str:
    return "x".join(map(str, getattr(site.get(), "shape", ()))) or "scalar"


def _batch_first(node: Node | None) -> bool:
    """False in and around torch's attention and recurrent layers that put the sequence first."""
    if node is None:
        return True
    module = node.module
    if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder) and len(module.layers):
        module = module.layers[0]
    said = getattr(getattr(module, "self_attn", module), "batch_first", None)
    return _batch_first(node.parent) if said is None else bool(said)


class _Hooks:
    """Measures one module's input before the module can overwrite it, and its output."""

    def __init__(self, look: _Look, node: Node, entries: Entries) -> None:
        self._look, self._name = look, node.name
        features = roles.features_of(node.module)
        channels_first = features is not None and features.axis != -1
        self._axes = (0, 2, 1) if channels_first else (0, 1, 2) if _batch_first(node) else (1, 0, 2)
        self._input, self._output = (
            entries.hook(partial(self._measure, *reducers), "measure an activation") for reducers in (_INPUT, _OUTPUT)
        )

    def before(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        self._input(main_input(args, kwargs or {}))

    def after(self, module: nn.Module, args: Any, *rest: Any) -> None:
        self._output(main_output(rest[-1]))

    def methods(self, module: nn.Module) -> dict[str, Any]:
        return {}

    def _measure(self, whole: Reducer, halves: Reducer, value: Tensor | None) -> None:
        # In a backward pass, checkpointing runs the module again.
        x = None if private.in_backward() or private.in_functorch() else dense(value)
        if x is not None:
            self._look.measure(whole, self._name, x)
            if x.ndim == 3 and x.shape[self._axes[1]] > 1:
                self._look.measure(halves, self._name, x.permute(self._axes))


def _print_activations(table: Table) -> None:
    """Narrow tables, since one with all the columns would not fit a terminal."""
    for title, columns in (
        ("Activations", {"mean": "in mean", "std": "in std", "outmean": "out mean", "outstd": "out std"}),
        ("Mean and token norm of the input, by half of the sequence", _by_half(meanl="mean", norml="norm")),
        ("Token norm of the output, by half", _by_half(outnorml="norm")),
    ):
        rows = [[site, *map(row.get, columns)] for site, row in table.items() if row.keys() & columns.keys()]
        if rows:
            print_table(title, ["module", *columns.values()], rows)


def _by_half(**headings: str) -> dict[str, str]:
    halves = (("l", "1st"), ("r", "2nd"))
    return {name[:-1] + side: f"{heading} {half}" for name, heading in headings.items() for side, half in halves}


@contextmanager
def summarize_activations(
    model: nn.Module, infix: str | Iterable[str] = (), verbose: bool = False
) -> Iterator[dict[str, float]]:
    """Measure the input and output of each module whose name contains one of `infix`, or of all.

    The dict is filled when the block ends, from all the forward passes in it. `verbose` prints it too.
    """
    look, wanted = _Look(model), strings("infix", infix)
    nodes = [node for node in look.sites.walk() if node.reachable and not roles.is_container(node.module)]
    for text in wanted:
        if not any(text in node.name for node in nodes):
            look.messages.warn(f"infix {text!r} is in no module's name. The names are {some(n.name for n in nodes)}.")
    nodes = [node for node in nodes if not wanted or any(text in node.name for text in wanted)]
    log: dict[str, float] = {}
    entries = Entries(look.messages)
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for node in nodes:
            hooks = _Hooks(look, node, entries)
            fittings.attach(node.module, hooks)
            stack.callback(fittings.detach, node.module, hooks)
        yield log
    table = look.table()
    if nodes and not table:
        look.messages.warn("none of the chosen modules ran inside summarize_activations. Call the model in the block.")
    log.update(_flat("act", table, dict.fromkeys(name for row in table.values() for name in row)))
    if verbose:
        _print_activations(table)


def _repeats(sites: Sites) -> list[str]:
    """The blocks that are built like an earlier one beside them: the same class, parameters and shapes."""
    seen, repeats = set(), list[str]()
    for node in sites.walk():
        if node.parent is None or any(node.name.startswith(f"{name}.") for name in repeats[-1:]):
            continue
        numbered = node.attribute[-1:].isdigit() and next(node.module.children(), None) is not None
        if numbered or roles.is_container(node.parent.module):
            shapes = tuple((n, None if nn.parameter.is_lazy(p) else p.shape) for n, p in node.module.named_parameters())
            build = (node.parent.name, type(node.module), shapes)
            if shapes and build in seen:
                repeats.append(node.name)
            seen.add(build)
    return repeats


def print_weights(model: nn.Module, full: bool = False) -> dict[str, float]:
    """Print and return each parameter's mean, deviation, norm and top singular value.

    Of repeated blocks it takes the first, unless `full`.
    """
    look = _Look(model)
    repeats = [] if full else _repeats(look.sites)
    inside = tuple(f"{name}." for name in repeats)
    shown = [site for site in look.parameters() if not site.name.startswith(inside)]
    unread = []
    for site in shown:
        parameter = site.get()
        x = None if parameter is None else local(parameter)
        if x is None or not x.numel():
            unread.append(site.name)
            continue
        look.measure(_MOMENTS, site.name, x)
        if x.ndim > 1 and x.is_floating_point() and x.layout == torch.strided and site.shards <= 1:
            look.measure(_SPECTRUM, site.name, real(x))
    table = look.table()
    _print_parameters("Weights", shown, table)
    if spectra := [[name, _leading(row), row.get("stable_rank")] for name, row in table.items() if "singular" in row]:
        print_table("Spectra", ["matrix", "top singular values", "stable rank"], spectra)
    _print_names("Like an earlier block, and shown with full=True", repeats, limit=4)
    _print_names("No floating-point values to read (lazy, meta, empty or quantised)", unread)
    return _flat("weight", table, (*_SIZES, "singular"))


def _leading(row: Mapping[str, float]) -> str:
    return " ".join(f"{value:.3g}" for name, value in row.items() if name.startswith("singular"))


def summarize_gradients(model: nn.Module) -> dict[str, float]:
    """Print and return the mean, deviation and norm of each `.grad` as it is now, and name those that are None."""
    look = _Look(model)
    sites = look.parameters()
    for site, gradient in local_gradients(sites, look.messages):
        if gradient.numel():
            look.measure(_MOMENTS, site.name, gradient)
    table = look.table()
    _print_parameters("Gradients", sites, table)
    without = {site.name: p for site in sites if (p := site.get()) is not None and p.grad is None}
    _print_names("No gradient", [name for name, p in without.items() if p.requires_grad])
    _print_names("No gradient, because frozen", [name for name, p in without.items() if not p.requires_grad])
    return _flat("grad", table, _SIZES)


def _print_parameters(title: str, sites: list[ParameterSite], table: Table) -> None:
    if rows := [[site.name, _shape(site), *map(row.get, _SIZES)] for site in sites if (row := table.get(site.name))]:
        print_table(title, ["parameter", "shape", *_SIZES], rows)


def _print_names(heading: str, names: list[str], limit: int | None = None) -> None:
    if names:
        print(printable(f"{heading}: {some(names, limit or len(names))}"))
