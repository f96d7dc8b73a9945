"""Putting the stages of a pipeline together as one model."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..model.sites import ParameterSite, Sites
from ..record.keys import ROOT
from .exchange import Exchange


class Stage(NamedTuple):
    """Names are those within the stage's own module, which has `prefix` in front of them on its rank."""

    number: int
    prefix: str
    modules: list[str]
    parameters: dict[str, int]  # with their sizes


def stages_of(sites: Sites) -> list[Stage]:
    found = []
    for prefix, number in sites.stages.items():
        own = prefix if prefix.startswith("graph_") else ""  # one that the user chose stays
        modules = [node.name.removeprefix(own) for node in sites.walk() if node.prefix == prefix]
        sizes = {s.name.removeprefix(own): sites.sizes.get(s.name, 0) for s in sites.parameters if s.prefix == prefix}
        found.append(Stage(number, own, modules, sizes))
    return found


class Whole:
    """The names of all stages' sites. `names` has None for a site of this rank that is left to a later stage."""

    def __init__(self, own: list[Stage], exchange: Exchange, world: int) -> None:
        notes = exchange.swap("stages", json.dumps(own), list(range(world)))
        every = sorted({s[0]: Stage(*s) for note in [*map(json.loads, notes), own] for s in note}.values())
        counts = Counter(name for stage in every for name in (*stage.modules, *stage.parameters))
        self._clashes = any(counts[name] > 1 for stage in every for name in stage.parameters)
        self._shared = {name for name, count in counts.items() if count > 1}
        self._last = {name: stage.number for stage in every for name in stage.modules}
        self.sizes = {str(self._name(s, name)): size for s in every for name, size in s.parameters.items()}
        self.names = {s.prefix + name: self._name(s, name) for s in own for name in (*s.modules, *s.parameters)}
        self._stages = {self._name(s, name): s.number for s in every for name in (*s.modules, *s.parameters)}
        self._order = {name: i for i, name in enumerate(self.sizes)}
        self.last = every[-1].number

    def _name(self, stage: Stage, name: str) -> str | None:
        """A module around the layers of several stages, such as the model itself, gives the output of its last."""
        if name not in self._shared:
            return name
        if self._clashes and name != ROOT:
            return f"stage_{stage.number}.{name}"
        return name if self._last[name] == stage.number else None

    def name_of(self, site: str) -> str | None:
        return self.names.get(site, site)

    def places(self, parameters: list[ParameterSite]) -> list[int]:
        """Where this rank's parameters are among all."""
        return [self._order[str(self.names[site.name])] for site in parameters]

    def stage(self, name: str) -> int:
        return self._stages.get(name, 0)

    def renamed(self, value: Any) -> Any:
        """Plain data, with the whole model's names in it."""
        if isinstance(value, Mapping):
            return {key: self.renamed(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.renamed(each) for each in value]
        return self.names.get(value) or value if isinstance(value, str) else value
