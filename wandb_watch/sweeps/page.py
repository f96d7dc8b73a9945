"""A comparison as one page: the verdict and table, the settings, the curves, and one run against another."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from ..charts.page import Figure, Html, Page, Part, escape, table
from ..record.keys import GRAD_NORM, UPDATE_RATIO, WORST_OF
from . import plots
from .difference import FACTOR, LayerDifference
from .printing import difference_table, health, worst_table
from .settings import shown
from .summary import Curve, RunSummary

if TYPE_CHECKING:
    from .comparison import Comparison

_SCATTERS, _MAPPED, _LAYERS = 12, 4, 4
_CURVES = {
    GRAD_NORM: "Gradient norm",
    WORST_OF["activ_absmax"]: "Largest activation",
    WORST_OF["attn_max_logit"]: "Largest attention logit",
    UPDATE_RATIO: "Update ratio",
    WORST_OF["dead_neurons"]: "Dead units in the worst layer, percent",
}
_LEAST_DEAD = 0.1  # percent; a log axis has no 0

_SCRIPT = """
const chooser = document.getElementById("chosen-run");
if (chooser) {
  const chart = page.holders.indexOf(document.querySelector("#difference .chart"));
  page.draw = (i) => {
    if (i === chart) page.specs[i].params[0].value = Number(chooser.value);
    return page.embed(i, page.specs[i]);
  };
  const choose = () => {
    for (const pair of document.querySelectorAll("[data-choice]")) pair.hidden = pair.dataset.choice !== chooser.value;
    return page.draw(chart);
  };
  chooser.addEventListener("change", choose);
  for (const link of document.querySelectorAll("[data-choose]")) {
    link.addEventListener("click", () => { chooser.value = link.dataset.choose; choose(); });
  }
}
"""


def sweep_page(comparison: Comparison) -> Page:
    # Failed runs come first in the list: they are the ones that people want explained.
    compared = [run for run in comparison.runs if run.layers and comparison.neighbour(run.name)]
    compared.sort(key=lambda run: not run.failed)
    unreadable = comparison.unreadable
    parts = [
        Part("Runs", _runs(comparison, compared)),
        Part("Metric against each setting", _scatters(comparison)),
        Part("Safe and failing settings", _maps(comparison)),
        Part("Curves", _curves(comparison)),
        Part("A run against its nearest healthy neighbour", _differences(comparison, compared)),
        Part("Could not be read", [table(["run", "problem"], unreadable.items())] if unreadable else []),
    ]
    swept = ", ".join(setting.name for setting in comparison.swept[:_SCATTERS]) or "nothing"
    goal = f" The goal is to {comparison.goal} {comparison.metric}." if comparison.metric else ""
    return Page("Sweep", parts, f"The runs differ in {swept}.{goal}", script=_SCRIPT)


def _runs(comparison: Comparison, compared: list[RunSummary]) -> list[Any]:
    choices = {run: i for i, run in enumerate(compared)}
    metric = [comparison.metric] if comparison.metric else []
    worst_columns, worst_rows = worst_table(comparison)
    rows = []
    for i, run in enumerate(comparison.runs):
        name = escape(run.name)
        name = (
            f'<a href="#chosen" data-choose="{choices[run]}" style="white-space:nowrap">{name}</a>'
            if run in choices
            else name
        )
        word = f'<span class="badge critical">{health(run)}</span>' if run.failed else health(run)
        finding = run.first and Html(f'<span title="{escape(run.first.message)}">{escape(run.story)}</span>')
        settings = [setting.values[i] for setting in comparison.swept]
        rows.append([Html(name), *settings, *[run.metric] * len(metric), Html(word), finding, *worst_rows[i][1:]])
    columns = ["run", *(setting.name for setting in comparison.swept), *metric, "healthy", "first finding"]
    verdict = Html(f'<div class="card">{"<br>".join(map(escape, comparison.verdict))}</div>')
    note = "The columns after the first finding hold each run's worst values. Click a run to see how it differs."
    return [verdict, table([*columns, *worst_columns[1:]], rows), note]


def _scatters(comparison: Comparison) -> list[Any]:
    swept = comparison.swept[:_SCATTERS] if comparison.metric else []
    caption = "The best run is ringed. A run that exploded is drawn at the top." if comparison.best else ""
    return [
        Figure(plots.metric_against(comparison, s), f"{comparison.metric} against {s.name}", caption) for s in swept
    ]


def _maps(comparison: Comparison) -> list[Any]:
    swept = ([setting for setting in comparison.swept if not setting.is_seed] or comparison.swept)[:_MAPPED]
    pairs: list[Any] = list(itertools.combinations(swept, 2)) or [(setting, None) for setting in swept]
    caption = "A dashed line leads from the best run, which is ringed, to a first failure." * bool(comparison.margins)
    titles = [" and ".join(setting.name for setting in pair if setting) for pair in pairs]
    return [
        Figure(plots.safety_map(comparison, *pair), title, caption, wide=len(pairs) == 1)
        for pair, title in zip(pairs, titles, strict=True)
    ]


def _curves(comparison: Comparison) -> list[Any]:
    titles = {**({comparison.metric: comparison.metric} if comparison.metric else {}), **_CURVES}
    figures = [
        Figure(plots.overlaid(comparison, key), title)
        for key, title in titles.items()
        if any(key in run.curves and np.isfinite(run.curves[key].values).any() for run in comparison.runs)
    ]
    note = (
        "The best run is black. A red triangle marks the last value before one that is not finite. "
        "Curves that explode are cut off at the top."
    )
    return [note, *figures] if figures else []


def _drawn(layer: LayerDifference) -> tuple[str, int | None, tuple[Curve, Curve]]:
    least = _LEAST_DEAD if layer.statistic == "dead_neurons" else -np.inf
    ours, theirs = (Curve(x[~np.isnan(y)], np.maximum(y[~np.isnan(y)], least)) for x, y in layer.curves)
    return f"{layer.site}: {layer.statistic}", layer.parted, (ours, theirs)


def _differences(comparison: Comparison, compared: list[RunSummary]) -> list[Any]:
    if not compared:
        return []
    index = {run.name: i for i, run in enumerate(comparison.runs)}
    options, pairs, curves = [], [], []
    for choice, run in enumerate(compared):
        found = comparison.difference(run.name)
        values = [(s.name, s.values[index[run.name]], s.values[index[found.other]]) for s in comparison.swept]
        changes = ", ".join(f"{name} {shown(a)} against {shown(b)}" for name, a, b in values if a != b)
        text = f"{found} Settings: {changes or 'the same'}."
        layers = table(*difference_table(found)).markup if found.layers else ""
        options.append(f'<option value="{choice}">{escape(run.name)}: {escape(run.story)}</option>')
        pairs.append(f'<div data-choice="{choice}"{" hidden" * bool(choice)}><p>{escape(text)}</p>{layers}</div>')
        curves.append([_drawn(layer) for layer in found.layers[:_LAYERS]])
    chooser = f'<select id="chosen-run" autocomplete="off" style="max-width:90%">{"".join(options)}</select>'
    caption = (
        f"The dashed line is the step from which the two stay {FACTOR:g} times apart. For gradients and updates, "
        "the factor that all layers had from the start does not count."
    )
    return [
        Html(f'<label id="chosen" style="scroll-margin-top:110px">Run {chooser}</label>{"".join(pairs)}'),
        Figure(plots.layer_curves(curves), "The layers that differ most", caption, wide=True, id="difference"),
    ]
