"""Finding record files, and joining several into one `Record`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from ..messages import Messages
from .events import Event, Facts, Finding, Sample, Step
from .format import SUFFIX, Damaged, RecordError, decode
from .keys import worst
from .record import Record


@dataclass
class Segment:
    """What one watcher wrote."""

    meta: dict[str, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)

    @property
    def models(self) -> tuple[str, ...]:
        """The prefixes of the watched models. Segments with the same ones continue each other."""
        return tuple(self.meta.get("models", ()))


def read_segment(stream: IO[bytes], name: str) -> Segment:
    """Read one record file. Of a damaged one, the part before the damage is kept, with a warning."""
    segment = Segment()
    try:
        for item in decode(stream, name):
            if isinstance(item, dict):
                segment.meta.update(item)
            else:
                segment.events.append(item)
    except Damaged as damage:
        if not segment.events:
            raise
        Messages().warn(f"{damage} Loaded the part before it, up to step {segment.events[-1].step}.")
    return segment


def read_file(path: Path) -> Segment:
    with path.open("rb") as stream:
        return read_segment(stream, str(path))


def record_files(folder: Path) -> list[Path]:
    """The record files of a W&B run folder, or of a folder given as `dir=`, oldest first."""
    found = {p.name: p for place in (folder / "files", folder) for p in place.glob(f"*{SUFFIX}") if p.is_file()}
    return [found[name] for name in sorted(found)]


def _continued(events: Iterable[Event]) -> list[Event]:
    """One history, in which steps that were run again (after a resume) replace their first run."""
    history: list[Event] = []
    last: dict[type, int] = {}
    for event in events:
        if not isinstance(event, Finding) and not event.skipped:
            # A sample may follow the Step of the same or a later step; nothing else may go back.
            before: tuple[type, ...] = (Sample,) if isinstance(event, Sample) else (Sample, Step)
            before += (Facts,) if isinstance(event, Facts) and not event.aside else ()
            if any(kind in last and event.step <= last[kind] for kind in before):
                history = [earlier for earlier in history if earlier.step < event.step]
                last.clear()
            if not (isinstance(event, Facts) and event.aside):  # that step is still to be taken
                last[type(event)] = event.step
        history.append(event)
    return history


def merged(first: Sample, second: Sample) -> Sample:
    """Two watchers' samples of one step as one. They share only overview keys, where the worse wins."""
    values = dict(first.values)
    for key, value in second.values.items():
        values[key] = worst((values.get(key, value), value))
    names = {**first.facts, **second.facts}
    facts = {name: [*first.facts.get(name, ()), *second.facts.get(name, ())] for name in names}
    return Sample(
        first.step, values, {**first.histograms, **second.histograms}, facts, False, {**first.sizes, **second.sizes}
    )


def _side_by_side(histories: list[list[Event]]) -> list[Event]:
    steps: dict[int, Step] = {}
    samples: dict[int, Sample] = {}
    others: list[Event] = []
    for event in (event for history in histories for event in history):
        if isinstance(event, Finding | Facts) or event.skipped:
            others.append(event)
        elif isinstance(event, Sample):
            samples[event.step] = merged(samples[event.step], event) if event.step in samples else event
        else:
            earlier = steps.get(event.step, event)
            steps[event.step] = replace(earlier, grad_norm=worst((earlier.grad_norm, event.grad_norm)))
    return sorted([*others, *steps.values(), *samples.values()], key=lambda event: event.step)


def join(segments: Iterable[Segment], path: Path | None = None) -> Record:
    """The record that `segments`, oldest first, make together."""
    meta: dict[str, Any] = {}
    lines: dict[tuple[str, ...], list[Event]] = {}
    for segment in segments:
        meta.update(segment.meta)
        lines.setdefault(segment.models, []).extend(segment.events)
    histories = [_continued(events) for events in lines.values() if events]
    return Record(histories[0] if len(histories) == 1 else _side_by_side(histories), meta, path)


def load(path: str | os.PathLike[str]) -> Record:
    """The record in a record file, a W&B run folder, or a folder that was given as `dir=`."""
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no record file or run folder at {path}.")
    if path.suffix == ".wandb" and record_files(path.parent):
        path = path.parent
    files = record_files(path) if path.is_dir() else [path]
    if not files:
        runs = sorted(run.name for run in path.glob("*run-*") if run.is_dir())
        hint = f"It holds run folders; name one, such as {path / runs[-1]}." if runs else "Was the run watched?"
        raise RecordError(f"{path} holds no wandb_watch record (*{SUFFIX}). {hint}")
    return join(map(read_file, files), path)
