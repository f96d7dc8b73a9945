"""A record as one HTML page. This gathers the data; assets/report.js draws it with Vega-Lite."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np

from ..messages import Messages, printable
from ..record.events import SEVERITIES, Finding
from ..record.keys import GRAD_NORM, block_of, parse_key
from ..record.record import Record
from . import palette, thin
from .default import DEFAULT_LAYOUT, as_layout
from .evidence import evidence
from .layout import Layout
from .losses import read_losses
from .page import Figure, Html, Page, Part, asset, escape, script_json, table
from .plan import Chart, Plan, plan
from .roles import OTHER

# A cell is one span of one key, and takes 12 bytes in the page.
_CELLS, _SPANS, _OWN_SPANS, _HISTOGRAMS = 450_000, 300, 1000, 9000
_FILTER = Html('<input id="filter" type="search" placeholder="Filter by layer name" aria-label="Filter by layer name">')
_PLACED = {
    "exact": "",
    "estimated": "Steps are estimated from the W&B rows that also hold a sample.",
    "wandb": "Against W&B's own step, which need not be the optimizer's.",
}


class _Data:
    """The series of a page. Charts refer to them by number, so each is stored once."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.histograms = {key for sample in record.samples for key in sample.histograms}
        self.series: list[dict[str, Any]] = []
        self.axes: list[dict[str, Any]] = []
        self._numbers: dict[str, int] = {}

    def of(self, key: str) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.series)
            parsed = parse_key(key)
            block = block_of(parsed.site)
            names = {"key": key, "site": parsed.site, "block": block.name if block else parsed.site}
            self.series.append({**{k: printable(name) for k, name in names.items()}, "head": parsed.head})
        return self._numbers[key]

    def curve(self, name: str, steps: np.ndarray, values: np.ndarray) -> int:
        """A series that has steps of its own."""
        self.series.append({**dict.fromkeys(("key", "site", "block"), printable(name)), **self._own(steps, values)})
        return len(self.series) - 1

    def finish(self) -> dict[str, Any]:
        record = self.record
        histograms = [key for key in self._numbers if key in self.histograms]
        for key in histograms:
            limit = min(max(_HISTOGRAMS // len(histograms), 2), 60)
            self.series[self.of(key)].update(thin.thin_histograms(record.samples, key, limit))
        if GRAD_NORM in self._numbers:
            norms = record[GRAD_NORM]  # it has every step, not only the sampled ones
            self.series[self.of(GRAD_NORM)].update(self._own(norms.index.to_numpy(), norms.to_numpy()))
        keys = [key for key in self._numbers if key not in self.histograms and key != GRAD_NORM]
        if keys:
            starts = thin.spans(len(record.samples), min(max(_CELLS // len(keys), 2), _SPANS))
            self.axes.append(thin.axis(record.steps, starts))
            batch = max(2_000_000 // len(record.samples), 1)  # bounds the memory
            for some in (keys[i : i + batch] for i in range(0, len(keys), batch)):
                for key, thinned in zip(some, thin.thin(*record.matrix(some), starts), strict=True):
                    self.series[self.of(key)].update(thinned, axis=len(self.axes) - 1)
        return {"series": self.series, "axes": self.axes}

    def _own(self, steps: np.ndarray, values: np.ndarray) -> dict[str, Any]:
        starts = thin.spans(len(steps), _OWN_SPANS)
        self.axes.append(thin.axis(steps, starts))
        (thinned,) = thin.thin(values[:, None], np.ones((len(values), 1), bool), starts)
        return {**thinned, "axis": len(self.axes) - 1}


def _figure(chart: Chart, data: _Data, number: int) -> Figure | None:
    panel = chart.panel
    roles = [(group.role, group.keys) for group in chart.groups]
    if (roles[0][1][0] in data.histograms) != (panel.kind == "histogram"):
        return None
    shown = chart.shown
    if panel.kind == "histogram":
        shown = len(chart.keys) - 1
        roles = [(parse_key(key).site, [key]) for _, keys in roles for key in keys]
    elif len(roles) == 1 and roles[0][0] == OTHER:
        roles = [("all layers", roles[0][1])]
    groups = [{"name": printable(role), "series": [data.of(key) for key in keys]} for role, keys in roles]
    described = {"kind": panel.kind, "log": panel.log, "worst": panel.worst, "unit": chart.statistic}
    overview = chart.statistic == "watch"
    return Figure({**described, "groups": groups, "shown": shown, "overview": overview, "panel": number}, panel.title)


def _loss(chart: Chart, data: _Data) -> Figure | None:
    losses = read_losses(data.record)
    if not losses.curves:
        return None
    groups = [{"name": "", "series": [data.curve(name, *curve) for name, curve in losses.curves.items()]}]
    described = {"kind": "lines", "log": chart.panel.log, "overview": True, "ownSteps": losses.placed == "wandb"}
    caption = _PLACED[losses.placed] + ("" if losses.whole else " Its last steps may not be on disk yet.")
    caption += " The run's file is long, so only stretches of your own loss are read." * losses.thinned
    return Figure({**described, "groups": groups, "shown": 0}, chart.panel.title, caption.strip())


def _incident(finding: Finding) -> str:
    if "phase" not in finding.evidence:
        return ""
    labels = {"phase": "Phase", "operation": "Operation", "source": "Line", "incident": "Saved as"}
    known = [(label, finding.evidence[name]) for name, label in labels.items() if finding.evidence.get(name)]
    lines = "<br>".join(f"<b>{label}:</b> <code>{escape(value)}</code>" for label, value in known)
    return f'<p style="overflow-wrap:anywhere">{lines}</p>'


def _card(number: int, finding: Finding, linked: bool) -> str:
    link = f'<a href="#evidence" data-finding="{number}">Show the chart</a>' if linked else ""
    remedy = f"<p><b>Try:</b> {escape(finding.remedy)}</p>" if finding.remedy else ""
    return (
        f'<div class="card finding"><h3><span class="badge {finding.severity}">{finding.severity}</span> '
        f"{escape(finding.kind)} at <code>{escape(finding.site)}</code>, step {finding.step}</h3>"
        f"<p>{escape(finding.message)}</p>{_incident(finding)}{remedy}{link}</div>"
    )


def _samples(record: Record) -> str:
    return f"{len(record.samples):,} sample{'s' * (len(record.samples) != 1)}"


def _findings(data: _Data) -> Part:
    record = data.record
    if not record.findings:
        return Part("Findings", [f"No findings in {_samples(record)}."])
    # The earliest serious finding is the likeliest cause of the others.
    findings = sorted(record.findings, key=lambda f: (not f.serious, f.step, -SEVERITIES.index(f.severity)))
    keys = {key: parse_key(key) for key in record if key not in data.histograms}
    cards = "".join(_card(number, finding, bool(keys)) for number, finding in enumerate(findings))
    items: list[Any] = [Html(f'<div id="findings">{cards}</div>', wide=not keys)]
    if keys:
        groups = [
            {
                "name": printable(f"{finding.kind} at {finding.site}, step {finding.step}"),
                "series": [data.of(key) for key in evidence(finding, keys)],
                "step": finding.step,
            }
            for finding in findings
        ]
        described = {"kind": "evidence", "log": True, "overview": True, "groups": groups, "shown": 0}
        items.append(Figure(described, "Evidence", id="evidence"))
    return Part("Findings", items)


def _subtitle(record: Record) -> str:
    if not record.samples:
        return "Nothing has been sampled yet."
    facts = [f"{_samples(record)} of steps {record.steps[0]:,} to {record.steps[-1]:,}"]
    facts.append(f"{len(record.keys()):,} keys")
    if record.skipped:
        facts.append(f"{len(record.skipped):,} steps skipped by the gradient scaler")
    return " · ".join(facts)


def _warn_of_own_panels_left_out(layout: Layout, planned: Plan, record: Record) -> None:
    """The default's panels are for any model, but a user's own that finds nothing is likely a typing mistake."""
    fine = [panel for section in DEFAULT_LAYOUT.sections for panel in section.panels]
    fine += [chart.panel for charts in planned.values() for chart in charts]
    for panel in (panel for section in layout.sections for panel in section.panels if panel not in fine):
        statistics = ", ".join(sorted({parse_key(key).statistic for key in record}))
        Messages().warn(
            f"the panel {panel.title!r} is left out: no key has the statistic {panel.statistic!r} at "
            f"{panel.sites!r}. The run's statistics: {statistics}."
        )


def report(record: Record, path: str | os.PathLike[str] | None = None, layout: Any = None) -> Page:
    """The report of `record`, written to `path` if given. It shows inline in a notebook."""
    if not isinstance(record, Record):
        raise TypeError(f"record must be a Record, as wandb_watch.load() returns; got {type(record).__name__}.")
    data = _Data(record)
    parts = [_findings(data)]
    panels: dict[tuple[str, int], int] = {}
    planned = plan(as_layout(layout), record)
    _warn_of_own_panels_left_out(as_layout(layout), planned, record)
    for name, charts in planned.items():
        figures = []
        for chart in charts:
            if chart.panel.kind == "loss":
                figures.append(_loss(chart, data))
            elif chart.groups:
                figures.append(_figure(chart, data, panels.setdefault((name, id(chart.panel)), len(panels))))
        drawn = [figure for figure in figures if figure]
        if len(drawn) % 2:  # no row stays half empty, and a grid of heads stays beside its lines
            odd = -1 if any(figure.chart["kind"] == "heads" for figure in drawn) else 0
            drawn[odd] = replace(drawn[odd], wide=True)
        parts.append(Part(name, drawn))
    if record.config:
        parts.append(Part("Config", [table(["name", "value"], ((k, str(v)[:200]) for k, v in record.config.items()))]))
    colours = {
        "ramp": palette.RAMP,
        "depths": palette.depth_colours(64),
        "categories": palette.CATEGORIES,
        "failed": palette.FAILED,
        "muted": palette.MUTED,
        "nonfinite": palette.NONFINITE,
    }
    marked = sorted({finding.step for finding in record.findings if finding.serious})
    shared = {**data.finish(), "colours": colours, "marked": marked}
    script = f"const report = {script_json(shared)};\n{asset('specs.js')}\n{asset('report.js')}"
    title = record.run.get("name") or record.run.get("id") or "Training run"
    page = Page(str(title), parts, _subtitle(record), _FILTER, script)
    if path is not None:
        page.save(path)
    return page
