"""The charts of a comparison. Users' names appear only in data values and titles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import altair as alt
import numpy as np

from ..charts.palette import CATEGORIES, FAILED, HEALTHY, MUTED, NONFINITE
from ..messages import printable
from .settings import Setting, shown
from .summary import Curve, RunSummary

if TYPE_CHECKING:
    from .comparison import Comparison

Spec = dict[str, Any]

_CROSS = "M-1,-.65L-.65,-1L0,-.35L.65,-1L1,-.65L.35,0L1,.65L.65,1L0,.35L-.65,1L-1,.65L-.35,0Z"
_LOOKS = {
    "safe": (HEALTHY, "circle"),
    "mixed": (CATEGORIES[1], "diamond"),
    "failed": (FAILED, _CROSS),
    "unknown": (MUTED, "square"),
}
_INK = "#1c2330"
_HEIGHT = 260
_TICKS = 10
_METRIC_ROOM, _CURVE_ROOM = 10, 10_000  # times the largest value of a run that did not fail
_ROWS = alt.NamedData("rows")
_LEGEND = alt.Legend(title=None, orient="top", symbolOpacity=1)


def _chart(**size: Any) -> Any:
    return alt.Chart(_ROWS, **size)


def _filled(chart: Any, rows: list[dict[str, Any]]) -> Spec:
    """The rows go in after Altair has checked the chart: it would copy and check every number."""
    spec = chart.to_dict()
    return {**spec, "datasets": {**spec.get("datasets", {}), "rows": rows}}


def _card(*layers: Any, height: int = _HEIGHT) -> Any:
    return alt.layer(*layers).properties(width="container", height=height)


def _by_outcome(rows: list[dict[str, Any]], legend: Any = _LEGEND) -> dict[str, Any]:
    present = [outcome for outcome in _LOOKS if any(row["outcome"] == outcome for row in rows)]
    colours, shapes = ([_LOOKS[outcome][i] for outcome in present] for i in (0, 1))
    return {
        "color": alt.Color("outcome:N", scale=alt.Scale(domain=present, range=colours), legend=legend),
        "shape": alt.Shape("outcome:N", scale=alt.Scale(domain=present, range=shapes), legend=legend),
    }


def _along(channel: Any, field: str, setting: Setting) -> Any:
    title = printable(setting.name)
    if setting.scale == "category":
        order = sorted({_place(setting, i) for i in range(len(setting.values))})
        return channel(f"{field}:N", title=title, scale=alt.Scale(domain=order), axis=alt.Axis(labelAngle=0))
    levels = sorted({value for value in setting.values if value is not None})
    ticks: Any = {"values": levels} if len(levels) <= _TICKS else {"tickCount": 5}
    kind: Any = {"type": "log"} if setting.scale == "log" else {"zero": False}
    scale = alt.Scale(nice=False, padding=28, **kind)
    axis = alt.Axis(
        format=",~f" if all(type(v) is int for v in levels) else ".3~g",
        labelOverlap="greedy",
        labelSeparation=6,
        titleLimit=220,
        **ticks,
    )
    return channel(f"{field}:Q", title=title, scale=scale, axis=axis)


def _place(setting: Setting, run: int) -> Any:
    return printable(shown(setting.values[run])) if setting.scale == "category" else setting.values[run]


def _value_axis(field: str, values: np.ndarray, title: str | None, zeros_matter: bool = True) -> Any:
    """Logarithmic if the values range widely, as a diverged run's do."""
    values = values[np.isfinite(values)]
    values = values if zeros_matter else values[values != 0]
    if len(values) and 0 < 20 * values.min() < values.max():
        decades = math.log10(values.max()) - math.log10(values.min())
        low, stride = math.floor(math.log10(values.min())), math.ceil(decades / 6)
        powers = range(low, min(low + math.ceil(decades) + 1, 308), stride)
        ticks = [m * 10.0**e for e in powers for m in ((1, 3) if decades < 3 else (1,))]
        scale, axis = alt.Scale(type="log", nice=False, padding=12), alt.Axis(format=".4~g", values=ticks)
    else:
        scale, axis = alt.Scale(zero=False, padding=12), alt.Axis(format=".4~g", tickCount=6)
    return alt.Y(f"{field}:Q", title=title, scale=scale, axis=axis)


def _ceiling(sound: Any, room: float) -> float:
    """Where to stop an axis, so that a run that exploded does not flatten those that did not."""
    values = np.array(sound, float)
    values = values[np.isfinite(values) & (values > 0)]
    return room * float(values.max()) if len(values) else math.inf


def _ring(base: Any) -> Any:
    return base.transform_filter("datum.best").mark_point(size=420, color=_INK, strokeWidth=1.5, opacity=1)


def metric_against(comparison: Comparison, setting: Setting) -> Spec:
    """A run without a finite metric is not dropped: it stands in a row above the others."""
    rows = [
        {
            "run": printable(run.name),
            "x": _place(setting, i),
            "y": run.metric if run.metric is not None and math.isfinite(run.metric) else None,
            "metric": "none" if run.metric is None else shown(run.metric),
            "outcome": run.outcome,
            "why": printable(run.story),
            "best": run.name == comparison.best,
        }
        for i, run in enumerate(comparison.runs)
        if _place(setting, i) is not None
    ]
    ceiling = _ceiling([run.metric for run in comparison.runs if not run.failed], _METRIC_ROOM)
    for row in rows:
        row["y"] = row["y"] and min(row["y"], ceiling)
    y = _value_axis("y", np.array([row["y"] for row in rows], float), printable(str(comparison.metric)))
    tips = ["run:N", alt.Tooltip("x:N", title="setting"), "metric:N", "why:N"]
    base = _chart().encode(x=_along(alt.X, "x", setting), tooltip=tips)
    valued = base.transform_filter("isValid(datum.y)").encode(y=y)
    marks: Any = {"filled": True, "size": 90, "opacity": 0.85}
    lost = any(row["y"] is None for row in rows)
    looks = _by_outcome(rows, alt.Legend(title=None, orient="top", offset=34 if lost else 18))
    layers = [valued.mark_point(**marks).encode(**looks), _ring(valued)]
    if lost:
        label = alt.Chart(alt.InlineData(values=[{"row": 0}])).mark_text(
            text="no value", align="right", dx=-6, color=MUTED
        )
        above = base.transform_filter("!isValid(datum.y)").mark_point(**marks).encode(**looks)
        layers += [above.encode(y=alt.value(-12)), label.encode(x=alt.value(0), y=alt.value(-12))]
    return _filled(_card(*layers), rows)


def safety_map(comparison: Comparison, across: Setting, up: Setting | None) -> Spec:
    """A mark for each pair of values, and a line from the best run to each first failure."""
    cells: dict[tuple[Any, Any], list[RunSummary]] = {}
    where = {}
    for i, run in enumerate(comparison.runs):
        place = (_place(across, i), _place(up, i) if up else "")
        if None not in place:
            cells.setdefault(place, []).append(run)
            where[run.name] = place
    rows: list[dict[str, Any]] = []
    for (x, y), runs in cells.items():
        known = {run.outcome for run in runs} - {"unknown"}
        outcome = "mixed" if len(known) == 2 else next(iter(known), "unknown")
        stories = "; ".join(printable(f"{run.name}: {run.story}") for run in runs[:4])
        failed = f"{sum(run.failed for run in runs)} of {len(runs)}"
        best = any(run.name == comparison.best for run in runs)
        rows.append({"x": x, "y": y, "outcome": outcome, "failed": failed, "runs": stories, "best": best})
    looks = _by_outcome(rows)
    for margin in comparison.margins:
        start, end = where.get(str(comparison.best)), where.get(margin.run)
        if start and end and start != end and margin.changes.keys() <= {across.name, up and up.name}:
            factor = margin.factor
            text = "" if factor is None else f"x {factor:.3g}" if factor > 1 else f"/ {1 / factor:.3g}"
            rows += [{"x": x, "y": y, "way": margin.run, "text": t} for (x, y), t in ((start, ""), (end, text))]
    y = _along(alt.Y, "y", up) if up else alt.Y("y:N", axis=None)
    base = _chart().encode(x=_along(alt.X, "x", across), y=y)
    ways = base.transform_filter("isValid(datum.way)")
    marks = base.transform_filter("!isValid(datum.way)").encode(tooltip=["failed:N", "runs:N"])
    layers = [
        ways.mark_line(color=_INK, strokeDash=[4, 3], strokeWidth=1.2).encode(detail="way:N"),
        marks.mark_point(filled=True, size=170 if len(cells) < 60 else 70, opacity=1).encode(**looks),
        _ring(marks),
        ways.mark_text(dx=-12, dy=-18, align="right", fontWeight="bold", color=_INK).encode(text="text:N"),
    ]
    return _filled(_card(*layers, height=min(50 + 40 * len({y for _, y in cells}), _HEIGHT)), rows)


def _series(curve: Curve, positive: bool) -> dict[str, Any]:
    """The points that can be drawn, and the one after which the values stop being finite."""
    finite = np.isfinite(curve.values)
    kept = finite & (curve.values > 0) if positive else finite
    before = curve.steps[: finite.argmin()][kept[: finite.argmin()]]
    return {
        "step": curve.steps[kept].astype(int).tolist(),
        "value": [float(f"{value:.4g}") for value in curve.values[kept].tolist()],
        "last": int(before[-1]) if len(before) else None,
    }


def _broken(base: Any, rows: list[dict[str, Any]]) -> list[Any]:
    ends = base.transform_filter("datum.step === datum.last")
    marks = ends.mark_point(shape="triangle-up", filled=True, size=90, color=NONFINITE, opacity=1)
    return [marks] if any(row["last"] is not None for row in rows) else []


def overlaid(comparison: Comparison, key: str) -> Spec:
    runs = [run for run in reversed(comparison.runs) if key in run.curves]  # the best are drawn last, on top
    sound = [value for run in runs if not run.failed for value in run.curves[key].values]
    ceiling = _ceiling(sound, _METRIC_ROOM if key == comparison.metric else _CURVE_ROOM)
    curves = [Curve(x, np.where(np.isfinite(y), y.clip(max=ceiling), y)) for x, y in (run.curves[key] for run in runs)]
    values = np.concatenate([curve.values for curve in curves])
    y = _value_axis("value", values, None, zeros_matter=key.endswith("dead_neurons"))
    log = y.to_dict()["scale"].get("type") == "log"
    rows = [
        {
            "run": printable(run.name),
            "outcome": run.outcome,
            "why": printable(run.story),
            "best": run.name == comparison.best,
            **_series(curve, log),
        }
        for run, curve in zip(runs, curves, strict=True)
    ]
    x = alt.X("step:Q", scale=alt.Scale(nice=False), axis=alt.Axis(tickCount=6))
    base = _chart().transform_flatten(["step", "value"]).encode(x=x, y=y, tooltip=["run:N", "why:N"])
    # A line through a single point would not show.
    lone = any(len(row["step"]) == 1 for row in rows)
    lines = base.mark_line(strokeWidth=1.3, opacity=0.75 if len(rows) < 30 else 0.35, point=lone)
    best = base.transform_filter("datum.best").mark_line(color=_INK, strokeWidth=2.2)
    colour = _by_outcome(rows)["color"]
    return _filled(_card(lines.encode(color=colour, detail="run:N"), best, *_broken(base, rows), height=230), rows)


def layer_curves(curves: Sequence[Sequence[tuple[str, int | None, tuple[Curve, Curve]]]]) -> Spec:
    """For each choice of run, some layers: a title, the step at which they part, and the curve in both runs.

    The signal `choice` says which are shown.
    """
    sides = ["this run", "its neighbour"]
    rows = [
        {"choice": choice, "rank": rank, "layer": printable(title), "parted": parted, "side": side}
        | _series(curve.thinned(60), positive=True)
        for choice, layers in enumerate(curves)
        for rank, (title, parted, pair) in enumerate(layers)
        for side, curve in zip(sides, pair, strict=True)
    ]
    base = _chart(width=225, height=170).encode(x=alt.X("step:Q", title="step", axis=alt.Axis(tickCount=4)))
    scale = alt.Scale(type="log", nice=False, padding=8)
    values = base.encode(
        y=alt.Y("value:Q", title=None, scale=scale, axis=alt.Axis(format=".4~g", tickCount=4, grid=False))
    )
    colour = alt.Color("side:N", scale=alt.Scale(domain=sides, range=[FAILED, HEALTHY]), legend=_LEGEND)
    parted = _chart().transform_filter("isValid(datum.parted)").transform_aggregate(groupby=["parted"])
    layers = alt.layer(
        parted.mark_rule(color=MUTED, strokeDash=[4, 3]).encode(x="parted:Q"),
        values.mark_line(strokeWidth=1.6).encode(color=colour, tooltip=["step:Q", "value:Q"]),
        *_broken(values, rows),
    )
    header = alt.Header(title=None, labelFontSize=12, labelLimit=270)
    chart = layers.facet(alt.Facet("layer:N", header=header, sort=alt.EncodingSortField("rank", "min")), columns=4)
    chart = chart.transform_filter("datum.choice === choice").transform_flatten(["step", "value"])
    return _filled(chart.add_params(alt.param(name="choice", value=0)).resolve_scale(y="independent"), rows)
