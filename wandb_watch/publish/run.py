"""Publishing to one W&B run without dropping or moving any of the user's rows.

A run has one pending row, and committing it uses up a step number that the user may need. So a sample
joins the pending row, and the next waits until the user has committed that.
"""

from __future__ import annotations

import atexit
import itertools
import os
import re
import sys
from pathlib import Path
from typing import Any

from ..messages import Messages
from ..record.keys import STEP, worst
from ..record.load import load, record_files
from . import private
from .budget import is_prominent
from .feed import Feed, Row
from .findings import announce, summarise, table
from .visuals import attach_report

_publishers: dict[int, Publisher] = {}


def check_run(run: Any) -> None:
    """Refuse a `run=` argument that is not a run, None or False."""
    if run not in (None, False) and not hasattr(run, "define_metric"):
        raise TypeError(f"run must be a W&B run, None for the current one, or False for none; got {run!r}.")


def active_run(given: Any = None) -> Any:
    """`given`, or else `wandb.run`, if it can be logged to."""
    run = getattr(sys.modules.get("wandb"), "run", None) if given is None else given
    return run if run and not getattr(run, "disabled", False) and not private.is_finished(run) else None


def publisher_of(run: Any, messages: Messages) -> Publisher:
    if id(run) not in _publishers:
        _publishers[id(run)] = Publisher(run, messages)
    return _publishers[id(run)]


class Publisher:
    """All the watchers of a run share one, as they share its pending row."""

    def __init__(self, run: Any, messages: Messages) -> None:
        self.run = run
        self.feeds: list[Feed] = []
        self._messages = messages
        self._pid = os.getpid()
        self._defined: set[str] = set()
        self._saved: dict[Path, int] = {}
        self._announced: dict[Feed, int] = {}
        self._pending: Row | None = None  # what we have in the uncommitted row
        self._pending_at: int | None = None
        self._polled_at: int | None = None
        self._summary_is_due = False
        # Shared mode has no step of its own to disturb, and none to read.
        self._shared = getattr(run.settings, "mode", None) == "shared"
        self.hears_finish = private.call_before_finish(run, self.finish)
        if not self.hears_finish:
            messages.warn("this wandb has no finish hook that we know, so call unwatch() before run.finish().")
        atexit.register(self.finish)  # registered after wandb's own, so it runs while the run is open

    @property
    def folder(self) -> Path:
        return Path(self.run.dir)

    def earlier_records(self) -> list[Path]:
        """The record files of the run that this one resumes, if they are on this machine."""
        own = self.folder.parent
        same_id = re.compile(rf"(offline-)?run-\d+_\d+-{re.escape(self.run.id)}")
        folders = [folder for folder in own.parent.iterdir() if folder != own and same_id.fullmatch(folder.name)]
        return [file for folder in folders for file in record_files(folder)]

    def describe(self, feed: Feed) -> None:
        run = self.run
        config = {key: value for key, value in run.config.as_dict().items() if not key.startswith("_wandb")}
        feed.writer.describe(config=config, run={"id": run.id, "name": run.name, "sweep": run.sweep_id})

    def poll(self) -> None:
        """Publish what can be published now."""
        self._announce_findings()
        # A last backlog is published whole.
        ready = [feed for feed in self.feeds if feed.waiting == 1 or (feed.waiting and not feed.ended)]
        step = None if self._pending is None else self._follow_commits(must_know=bool(ready))
        for feed in ready:
            self._offer(feed, step)
            step = None

    def make_way(self, feed: Feed) -> None:
        """A new sample is about to join `feed`."""
        self.poll()
        if feed.waiting and feed.commit is False:
            feed.messages.say(
                "samples come faster than you commit rows to W&B, so it gets the newest each time you do, and "
                "the rest at the end. The record has them all. commit=True publishes each at once, which "
                "moves W&B's own step counter."
            )

    def _announce_findings(self) -> None:
        new = [finding for feed in self.feeds for finding in feed.findings[self._announced.get(feed, 0) :]]
        if new:
            self._announced = {feed: len(feed.findings) for feed in self.feeds}
            for finding in new:
                announce(self.run, finding)
            self._update_summary()
            # The table is whole each time, so it may take the place of one that is still pending.
            self.run.log(table([finding for feed in self.feeds for finding in feed.findings]), commit=False)

    def _follow_commits(self, must_know: bool) -> int | None:
        """See what became of the pending row. Gives the run's step if that was asked for, and the row is gone."""
        commits, step = private.commits_made(self.run), None
        if commits is not None and commits == self._polled_at:
            return None
        if must_know or commits is None:  # asking blocks on the service, and the summary can go by the local count
            self._polled_at, step = commits, self.run.step
            if step == self._pending_at:
                return None
            self._pending = None
        if self._summary_is_due:  # the commit has put the row's own values there
            self._summary_is_due = False
            self._update_summary()
        return step

    def _offer(self, feed: Feed, step: int | None) -> None:
        always = feed.commit is True or self._shared
        if self._pending is not None and self._pending[STEP] != feed.next_step:
            if feed.commit is False and not always:
                return
            self._commit()
        self.describe(feed)
        self._log(feed.take(), always, step)
        self._save(feed, finished=False)

    def _commit(self) -> None:
        if self._pending is not None and self.run.step == self._pending_at:
            self.run.log({}, commit=True)
        self._pending = None

    def _log(self, row: Row, commit: bool, step: int | None = None) -> None:
        """`step` is the run's, if that is known."""
        for key in row.keys() - self._defined:
            # One exact name each: overlapping globs, such as a framework's `*`, resolve at random.
            axis = {} if key == STEP else {"step_metric": STEP, "step_sync": False}
            if "*" not in key:
                self.run.define_metric(key, hidden=not is_prominent(key), **axis)
            self._defined.add(key)
        if self._pending is not None:
            row = _together(self._pending, row)
        elif not commit:
            self._pending_at = self.run.step if step is None else step
            self._polled_at, self._summary_is_due = private.commits_made(self.run), True
        self.run.log(row, commit=commit)
        self._pending = None if commit else {k: v for k, v in row.items() if k.startswith("watch/")}
        if commit:
            self._update_summary()

    def _update_summary(self) -> None:
        values: dict[str, Any] = {}
        for feed in self.feeds:
            values = _together(values, feed.worst)
        values.update(summarise([finding for feed in self.feeds for finding in feed.findings]))
        if values:
            self.run.summary.update(values)

    def _save(self, feed: Feed, finished: bool) -> None:
        """Have W&B store the record: at the end, and whenever it has doubled, in case there is no end."""
        for file in feed.writer.files:
            size = file.stat().st_size
            if finished or size >= 2 * self._saved.get(file, 0):
                self._saved[file] = size
                self.run.save(str(file), base_path=file.parent, policy="end" if finished else "now", glob=False)

    def drain(self) -> None:
        """Publish every waiting sample, each in a row of its own."""
        self.poll()
        rows = sorted((row for feed in self.feeds for row in feed.take_all()), key=lambda row: row[STEP])
        for step, same in itertools.groupby(rows, lambda row: row[STEP]):
            if self._pending is not None and self._pending[STEP] != step:
                self._commit()
            row: Row = {}
            for each in same:
                row = _together(row, each)
            self._log(row, commit=True)
        self._commit()
        self._update_summary()

    def finish(self) -> None:
        """The run is ending: close its watchers, and leave nothing of it behind."""
        if os.getpid() != self._pid or _publishers.pop(id(self.run), None) is None:
            return
        atexit.unregister(self.finish)
        for feed in self.feeds:
            with self._messages.guard("close a watcher as its run finished"):
                feed.on_finish()
        if private.is_finished(self.run):
            return
        with self._messages.guard("publish the last samples to W&B"):
            self.drain()
        for feed in self.feeds:
            with self._messages.guard("store the record with the run"):
                self.describe(feed)
                feed.writer.flush()
                self._save(feed, finished=True)
        if any(feed.attach_report and feed.worst for feed in self.feeds):
            with self._messages.guard("attach the report to the run"):
                attach_report(self.run, load(self.folder.parent))
        self.feeds = []


def _together(first: Row, second: Row) -> Row:
    """Two watchers' values for one step. They share only overview keys, where the worse counts."""
    shared = (key for key in first.keys() & second.keys() if isinstance(first[key], float))
    return {**first, **second, **{key: worst((first[key], second[key])) for key in shared}}
