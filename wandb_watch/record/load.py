"""Finding record files, and joining several into one `Record`."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from ..messages import Messages, some
from .events import Event, Facts, Finding, Sample, Step
from .format import SUFFIX, Damaged, RecordError, decode
from .history import History
from .keys import worst
from .record import Record


@dataclass
class Segment:
    """What one watcher wrote."""

    meta: dict[str, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    name: str = ""  # of its file

    @property
    def models(self) -> tuple[str, ...]:
        """The prefixes of the watched models. Segments with the same ones continue each other."""
        return tuple(self.meta.get("models", ()))


def read_segment(stream: IO[bytes], name: str) -> Segment:
    """Read one record file. Of a damaged one, the part before the damage is kept, with a warning."""
    segment = Segment(name=os.path.basename(name))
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
    """The record files of a W&B run folder, or of a folder given as `dir=`, oldest first. Hidden files are not."""
    found = {p.name: p for place in (folder / "files", folder) for p in place.glob(f"[!.]*{SUFFIX}") if p.is_file()}
    return [found[name] for name in sorted(found)]


def runs_in(segments: Iterable[Segment]) -> list[list[Segment]]:
    """The segments, oldest first, by job. Watchers of the same models that wrote at the same time are of two."""
    runs: list[list[Segment]] = []
    for new in segments:
        process, since = new.meta.get("process"), new.meta.get("since", math.inf)
        free = [run for run in runs if not any(s.models == new.models and s.meta.get("until", 0) > since for s in run)]
        named = [run for run in free if any(s.name in new.meta.get("continues", ()) for s in run)]
        own = [run for run in free if any(s.meta.get("process") == process for s in run)]
        if free:
            (named or own or free)[-1].append(new)
        else:
            runs.append([new])
    return runs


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
    lines: dict[Any, History] = defaultdict(History)
    for number, run in enumerate(runs_in(segments)):
        for segment in run:
            meta.update(segment.meta)
            lines[number, segment.models].extend(segment.events)
    histories = [history for history in lines.values() if history.events]
    return Record(histories[0] if len(histories) == 1 else _side_by_side([h.events for h in histories]), meta, path)


def read_runs(path: str | os.PathLike[str]) -> tuple[list[list[Segment]], Path]:
    """The segments at `path` by job, and the file or folder that holds them."""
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
    segments, errors = [], []
    for file in files:
        try:
            segments.append(read_file(file))
        except RecordError as error:
            errors.append(error)
    if not segments:
        raise errors[0]
    for each in errors:
        Messages().warn(f"{each} It is left out.")
    return runs_in(segments), path


def load(path: str | os.PathLike[str]) -> Record:
    """The record in a record file, a W&B run folder, or a folder that was given as `dir=`."""
    runs, path = read_runs(path)
    if len(runs) > 1:
        Messages().warn(
            f"{path} holds {len(runs)} runs that were written at the same time ({some(run[0].name for run in runs)}). "
            "This record has the findings of all, and the worst of their values. Load a file to get one run."
        )
    return join(sorted((segment for run in runs for segment in run), key=lambda segment: segment.name), path)
