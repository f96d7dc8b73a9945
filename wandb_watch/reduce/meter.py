"""The one route that every statistic takes: run its `partial`, and later its `finish`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from ..messages import Messages
from ..record.events import Histogram, Sample
from ..record.keys import NONFINITE, UPDATE_RATIO, WORST_OF, make_key, worst
from .parts import FAILED, Max, Part, Partials, Reducer, Slot, Totals
from .updates import overall_ratio

_TENSORS = ("activ_absmax", "grad_absmax", "weight_absmax")


def checked(reducer: Reducer) -> Reducer:
    """A user's reducer, whose parts are checked, and copied in case they are views of the tensor."""

    def measure(x: Tensor) -> dict[str, Part]:
        parts = reducer.partial(x.detach())
        if not isinstance(parts, Mapping) or not all(isinstance(part, Part) for part in parts.values()):
            raise TypeError("`partial` must return a dict of Sum, Max and Min")
        return {name: type(part)(*map(_own_copy, part.pieces)) for name, part in parts.items()}

    return replace(reducer, name=f"{reducer.name} ", partial=measure)  # the space keeps it apart from ours


def _own_copy(piece: Any) -> Tensor | float:
    if not isinstance(piece, Tensor):
        return float(piece)
    return piece.flatten().clone() if piece.ndim else piece.clone()


class Meter:
    """Runs reducers. One that fails costs its own statistic at that site, and nothing else."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self.reducers: dict[tuple[str, str], Reducer] = {}
        # By site and statistic. Each sample then has the same strings, which later stages look up faster.
        self._keys: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)

    def know(self, *reducers: Reducer) -> None:
        """Be ready to finish these, even if only another rank measures with them."""
        for reducer in reducers:
            self.reducers[reducer.on, reducer.name] = reducer

    def add(self, into: Partials, reducer: Reducer, site: str, parts: Mapping[str, Part]) -> None:
        """Add parts that are already computed."""
        if parts:
            self.reducers[reducer.on, reducer.name] = reducer
            into.add(Slot(reducer.on, reducer.name, site), parts)

    def measure(self, into: Partials, reducer: Reducer, site: str, *args: Any) -> Mapping[str, Part]:
        """Add `reducer.partial(*args)`, and return it."""
        try:
            parts = reducer.partial(*args)
            held = into.get(Slot(reducer.on, reducer.name, site))
            if held:
                _check_shapes(held, parts)
        except Exception as error:
            self._failed(reducer, site, error)
            self.add(into, reducer, site, {FAILED: Max(1.0)})
            return {}
        self.add(into, reducer, site, parts)
        return parts

    def sample(self, step: int, totals: Totals) -> Sample:
        """Finish every statistic, and add the overview."""
        values: dict[str, float] = {}
        histograms: dict[str, Histogram] = {}
        overview: dict[str, list[float]] = {statistic: [] for statistic in (*WORST_OF, *_TENSORS)}
        with np.errstate(all="ignore"):
            for (on, name, site), fields in totals.items():
                reducer = self.reducers.get((on, name))
                if reducer is None or FAILED in fields:
                    continue
                keys = self._keys[site]
                try:
                    result = reducer.finish(fields)
                    named = result if type(result) is dict or isinstance(result, Mapping) else {name.rstrip(): result}
                    for statistic, value in named.items():
                        if statistic not in keys:
                            keys[statistic] = (make_key(statistic, site), statistic.partition("/")[0])
                        key, kind = keys[statistic]
                        if type(value) is Histogram:
                            histograms[key] = value
                            continue
                        values[key] = value = float(value)
                        if kind in overview:
                            overview[kind].append(value)
                except Exception as error:
                    self._failed(reducer, site, error)
            if (ratio := overall_ratio(totals)) is not None:
                values[UPDATE_RATIO] = ratio
        values.update({key: worst(overview[name]) for name, key in WORST_OF.items() if overview[name]})
        values[NONFINITE] = float(sum(not math.isfinite(v) for name in _TENSORS for v in overview[name]))
        return Sample(step, values, histograms)

    def _failed(self, reducer: Reducer, site: str, error: Exception) -> None:
        name = reducer.name.split()[0]
        self._messages.failed(f"measure {name} at {site}; it is left out wherever it fails", error, topic=name)


def _check_shapes(held: Mapping[str, Part], new: Mapping[str, Part]) -> None:
    for name, part in new.items():
        if name in held:
            shapes = [tuple(getattr(p.pieces[0], "shape", ())) for p in (held[name], part)]
            if shapes[0] != shapes[1]:
                raise ValueError(f"{name!r} has shape {shapes[0]} in one call and {shapes[1]} in another")
