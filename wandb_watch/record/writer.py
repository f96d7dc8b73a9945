"""Appending to a record: in memory until it has a folder, and again whenever the disk refuses."""

from __future__ import annotations

import io
import secrets
import shutil
import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..messages import Messages
from .events import Event, Facts, Step
from .format import HEADER, SUFFIX, Encoder, RecordError, decode
from .load import Segment, join, read_file, read_segment, record_files
from .record import Record

_FLUSH_SECONDS = 5.0  # how long steps between samples may wait in memory


class RecordWriter:
    """One watcher's record file. Every watcher starts a new file, so none is ever overwritten."""

    def __init__(self, models: Iterable[str], messages: Messages) -> None:
        self.path: Path | None = None
        self.size = 0  # bytes on disk
        self._models = tuple(models)
        self._messages = messages
        self._encoder = Encoder()
        self._unwritten = bytearray(HEADER)
        self._flushed = time.monotonic()
        self._meta: dict[str, Any] = {}
        self._past: dict[str, Path] = {}
        self._record: Record | None = None
        self.describe(models=list(self._models))

    @property
    def files(self) -> list[Path]:
        """The files that hold this record, oldest first."""
        own = [self.path] if self.path and self.size else []
        return [self._past[name] for name in sorted(self._past)] + own

    def describe(self, **meta: Any) -> None:
        """Set metadata: `settings`, `config` or `run`."""
        frame = self._encoder.meta(meta)
        if self._meta.get(str(sorted(meta))) != frame:
            self._meta[str(sorted(meta))] = frame
            self._add(frame)

    def append(self, event: Event) -> None:
        self._add(self._encoder.event(event))
        if not isinstance(event, Step | Facts) or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def continue_from(self, files: Iterable[Path]) -> None:
        """Take those of `files` that are about the same models as this record's past."""
        for file in files:
            if file.name not in self._past and file != self.path and self._is_ours(file):
                self._past[file.name] = file
                self._record = None
        self._gather_past()

    def place(self, folder: Path) -> None:
        """Write the record into `folder`, from its beginning."""
        # The name sorts by time, and is new even to a server that holds files we cannot see.
        stamp = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S%f")
        self.path = folder / f"watch-{stamp}-{secrets.token_hex(2)}{SUFFIX}"
        self.flush()
        self.continue_from(record_files(folder))

    def flush(self) -> None:
        self._flushed = time.monotonic()
        if self.path is None or not self._unwritten:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("r+b" if self.size else "wb") as file:
                file.seek(self.size)  # over whatever a failed write left behind
                file.write(self._unwritten)
        except OSError as error:
            what = f"write the record to {self.path}; it is kept in memory until that works again"
            self._messages.failed(what, error)
        else:
            self.size += len(self._unwritten)
            self._unwritten.clear()

    def record(self) -> Record:
        """The record so far, with its past."""
        if self._record is None:
            self.flush()
            past = [read_file(path) for path in self.files if path != self.path and path.exists()]
            self._record = join([*past, self.segment()], self.path and self.path.parent)
        return self._record

    def segment(self) -> Segment:
        """What this writer wrote."""
        written = self.path.read_bytes()[: self.size] if self.path and self.size else b""
        return read_segment(io.BytesIO(written + self._unwritten), str(self.path or "the record"))

    def _add(self, frames: bytes) -> None:
        self._unwritten += frames
        self._record = None

    def _is_ours(self, file: Path) -> bool:
        try:
            with file.open("rb") as stream:
                first = next(decode(stream, str(file)), None)
        except (OSError, RecordError):
            return False
        return isinstance(first, Mapping) and tuple(first.get("models", ())) == self._models

    def _gather_past(self) -> None:
        """Copy earlier files beside ours, so that the folder alone holds the whole record."""
        if self.path is None:
            return
        for name, file in self._past.items():
            if file.parent != self.path.parent:
                with self._messages.guard(f"copy the earlier record {file}"):
                    self._past[name] = Path(shutil.copyfile(file, self.path.with_name(name)))
