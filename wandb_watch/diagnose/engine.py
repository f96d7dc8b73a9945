"""Running the rules over a stream of events, live or from a record."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from ..messages import Messages
from ..record.events import SEVERITIES, Finding, Sample, Step
from ..record.record import Record
from ..schema.statistics import BY_NAME
from .rule import Rule
from .rules import RULES, explains
from .rules.gradients import GradientSpike
from .spikes import NormHistory
from .view import View

_MOST_PER_KIND = 5


def _chosen(mute: str | Iterable[str], thresholds: Mapping[str, float], extra: Rule | Iterable[Rule]) -> list[Rule]:
    added = [extra] if not isinstance(extra, Iterable) else list(extra)
    for rule in added:
        if not isinstance(rule, Rule) or not rule.kind:
            raise TypeError(f"rules must be instances of wandb_watch.Rule with a `kind`; got {rule!r}.")
    rules = [kind() for kind in RULES] + [copy.deepcopy(rule) for rule in added]
    kinds = [rule.kind for rule in rules]
    for option, names in (("mute", [mute] if isinstance(mute, str) else mute), ("thresholds", thresholds)):
        for name in names:
            if name not in kinds:
                raise ValueError(f"{option} takes kinds of finding: {', '.join(kinds)}; got {name!r}.")
    for rule in rules:
        threshold = thresholds.get(rule.kind, rule.threshold)
        if not isinstance(threshold, numbers.Real) or not (threshold >= 0 or rule.kind not in thresholds):
            raise TypeError(f"The threshold of {rule.kind} must be a number of at least 0; got {threshold!r}.")
        rule.threshold = threshold
    return rules


class Diagnoser:
    """Raises each cause once: a finding is dropped if it repeats, or follows from, an earlier one."""

    def __init__(
        self,
        messages: Messages,
        mute: str | Iterable[str] = (),
        thresholds: Mapping[str, float] | None = None,
        rules: Rule | Iterable[Rule] = (),
        log: Collection[str] | None = None,
    ) -> None:
        self._messages = messages
        self._muted = {mute} if isinstance(mute, str) else set(mute)
        self._rules = _chosen(self._muted, thresholds or {}, rules)
        self.findings: list[Finding] = []
        for rule in self._rules:
            needed = [BY_NAME[name].logs for name in rule.needs if name in BY_NAME and log is not None]
            if rule.kind in (thresholds or ()) and (
                off := [logs for logs in needed if set(logs).isdisjoint(log or ())]
            ):
                messages.warn(
                    f"{rule.kind} has a threshold, but it is off: it needs {off[0][0]!r} among the values of log."
                )

    def spike_detector(self) -> Callable[[float], bool]:
        """A function that is given each step's gradient norm, and tells a spike just as the rule does."""
        threshold = next(rule.threshold for rule in self._rules if isinstance(rule, GradientSpike))
        return partial(NormHistory().is_spike, sigmas=threshold)

    def feed(self, event: Sample | Step) -> list[Finding]:
        """The new findings that `event` brings."""
        if isinstance(event, Step):
            return self._ask(lambda rule: rule.on_step(event))
        view = View(event)
        return self._ask(lambda rule: rule.on_sample(view) if all(map(view.has, rule.needs)) else ())

    def end(self) -> list[Finding]:
        return self._ask(lambda rule: rule.on_end())

    def _ask(self, question: Callable[[Rule], Iterable[Finding] | None]) -> list[Finding]:
        known = len(self.findings)
        for rule in self._rules:
            try:
                for finding in question(rule) or ():
                    if self._is_news(finding):
                        self.findings.append(finding)
            except Exception as error:
                self._messages.failed(f"apply the rule {rule.kind}", error)
        return self.findings[known:]

    def _is_news(self, finding: Finding) -> bool:
        same_kind = [earlier for earlier in self.findings if earlier.kind == finding.kind]
        rank = SEVERITIES.index
        if any(e.site == finding.site and rank(e.severity) >= rank(finding.severity) for e in same_kind):
            return False
        if finding.kind in self._muted or sum(e.severity == finding.severity for e in same_kind) >= _MOST_PER_KIND:
            return False
        return not any(earlier.serious and explains(earlier, finding) for earlier in self.findings)


def find_problems(
    record: Record,
    mute: str | Iterable[str] = (),
    thresholds: Mapping[str, float] | None = None,
    rules: Rule | Iterable[Rule] = (),
) -> list[Finding]:
    """Run the rules over a saved record. With the watcher's own arguments, this gives its findings."""
    diagnoser = Diagnoser(Messages(strict=True), mute, thresholds, rules)
    for event in record.events:
        if not isinstance(event, Finding):
            diagnoser.feed(event)
    diagnoser.end()
    return diagnoser.findings
