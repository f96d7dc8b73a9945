"""One-off looks at a model, for a terminal or a notebook. Each gives a flat dict that `wandb.log` takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from .._compat import pytorch
from ..measure.parameters import weights_of
from ..messages import printable, some
from ..model import roles
from ..model.sites import ParameterSite, Sites
from ..options import strings
from ..record.keys import make_key
from ..terminal import print_table
from .look import Look, Table

_SIZES = ("mean", "std", "norm")


def _flat(section: str, table: Table, statistics: Iterable[str]) -> dict[str, float]:
    """`section/statistic/site`."""
    wanted = tuple(statistics)
    return {f"{section}/{make_key(s, site)}": row[s] for site, row in table.items() for s in wanted if s in row}


def _shape(site: ParameterSite) -> str:
    return "x".join(map(str, getattr(site.get(), "shape", ()))) or "scalar"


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
    look, wanted = Look(model), strings("infix", infix)
    nodes = [node for node in look.sites.walk() if node.reachable and not roles.is_container(node.module)]
    for text in wanted:
        if not any(text in node.name for node in nodes):
            look.messages.warn(f"infix {text!r} is in no module's name. The names are {some(n.name for n in nodes)}.")
    nodes = [node for node in nodes if not wanted or any(text in node.name for text in wanted)]
    log: dict[str, float] = {}
    eager = torch.compiler.set_stance("force_eager") if pytorch.compiler_config() else nullcontext()
    with eager, look.at(nodes=nodes) as table:
        yield log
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
    look = Look(model)
    repeats = [] if full else _repeats(look.sites)
    inside = tuple(f"{name}." for name in repeats)
    shown = [site for site in look.parameters() if not site.name.startswith(inside)]
    with look.at(weights=shown) as table:
        unread = [site.name for site in shown if not any(x.numel() for x in weights_of([site]).values())]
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
    look = Look(model)
    sites = look.parameters()
    with look.at(gradients=True) as table:
        without = {site.name: p for site in sites if (p := site.get()) is not None and p.grad is None}
    _print_parameters("Gradients", sites, table)
    _print_names("No gradient", [name for name, p in without.items() if p.requires_grad])
    _print_names("No gradient, because frozen", [name for name, p in without.items() if not p.requires_grad])
    return _flat("grad", table, _SIZES)


def _print_parameters(title: str, sites: list[ParameterSite], table: Table) -> None:
    if rows := [[site.name, _shape(site), *map(row.get, _SIZES)] for site in sites if (row := table.get(site.name))]:
        print_table(title, ["parameter", "shape", *_SIZES], rows)


def _print_names(heading: str, names: list[str], limit: int | None = None) -> None:
    if names:
        print(printable(f"{heading}: {some(names, limit or len(names))}"))
