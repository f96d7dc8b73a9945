"""A sample, arranged the way rules ask about it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache

from ..record.events import Sample
from ..record.keys import Key, parse_key

_parse = lru_cache(maxsize=2**16)(parse_key)


@lru_cache(maxsize=8)
def _arranged(keys: tuple[str, ...]) -> tuple[dict[str, dict[str, str]], dict[str, dict[str, dict[str, str]]]]:
    """The keys by statistic and site, and those that have parts by these too. Most samples have the same keys."""
    whole: dict[str, dict[str, str]] = {}
    parts: dict[str, dict[str, dict[str, str]]] = {}
    for text in keys:
        key = _parse(text)
        if key.parts:
            parts.setdefault(key.statistic, {}).setdefault(key.site, {})["/".join(key.parts)] = text
        else:
            whole.setdefault(key.statistic, {})[key.site] = text
    return whole, parts


class View:
    """`step`, `values` and `facts` are the sample's. All mappings are in execution order."""

    def __init__(self, sample: Sample) -> None:
        self.step = sample.step
        self.values = sample.values
        self.facts = sample.facts
        self.skipped = sample.skipped
        self._whole_keys, self._part_keys = _arranged(tuple(sample.values))
        self._sites: dict[str, dict[str, float]] = {}
        self._parts: dict[str, dict[str, dict[str, float]]] = {}

    @cached_property
    def entries(self) -> list[tuple[Key, float]]:
        return [(_parse(key), value) for key, value in self.values.items()]

    def sites(self, statistic: str) -> Mapping[str, float]:
        """Each site's value of `statistic`."""
        if statistic not in self._sites:
            self._sites[statistic] = self._values_of(self._whole_keys.get(statistic, {}))
        return self._sites[statistic]

    def parts(self, statistic: str) -> Mapping[str, Mapping[str, float]]:
        """For each site, the values of its parts, heads or experts."""
        if statistic not in self._parts:
            keys = self._part_keys.get(statistic, {})
            self._parts[statistic] = {site: self._values_of(own) for site, own in keys.items()}
        return self._parts[statistic]

    def _values_of(self, keys: dict[str, str]) -> dict[str, float]:
        return dict(zip(keys, map(self.values.__getitem__, keys.values()), strict=True))
