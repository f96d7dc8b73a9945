"""A run's events in order, where steps that were run again, after a resume, replace their first run."""

from __future__ import annotations

from collections.abc import Iterable

from .events import Event, Facts, Finding, Sample, Step


class History:
    """Its lists only grow, or are replaced by new ones. So a list and its length stay a true picture."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._keep(list(events))

    def _keep(self, events: list[Event]) -> None:
        self.events = events
        self.samples = [e for e in events if isinstance(e, Sample) and not e.skipped]
        self.findings = [e for e in events if isinstance(e, Finding)]
        self._last: dict[type, int] = {}

    def extend(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Finding):
                self.findings.append(event)
            elif not event.skipped:
                # A sample may follow the Step of the same or a later step; nothing else may go back.
                before: tuple[type, ...] = (Sample,) if isinstance(event, Sample) else (Sample, Step)
                before += (Facts,) if isinstance(event, Facts) and not event.aside else ()
                if any(kind in self._last and event.step <= self._last[kind] for kind in before):
                    self._keep([earlier for earlier in self.events if earlier.step < event.step])
                if not (isinstance(event, Facts) and event.aside):  # that step is still to be taken
                    self._last[type(event)] = event.step
                if isinstance(event, Sample):
                    self.samples.append(event)
            self.events.append(event)
