"""Loading a record without most of its steps between samples, which are nearly all of its frames."""

from __future__ import annotations

import io
import re
from pathlib import Path

import numpy as np

from .format import FRAME, HEADER, STEP_FIELDS, RecordError, decode
from .load import Segment, join, load, record_files
from .record import Record

KEPT = 240

_PLAIN = np.dtype([("head", f"V{FRAME.size}"), ("step", "<i8"), ("grad_norm", "<f8"), ("skipped", "?")])
_HEAD = re.escape(FRAME.pack(b"T", STEP_FIELDS.size, 0)[:-4])
_STRETCH = re.compile(rb"(?:%s.{%d}\x00){1,4096}" % (_HEAD, 4 + STEP_FIELDS.size - 1), re.DOTALL)


def load_thinned(path: Path) -> Record:
    """Like `load`; but of a long run's steps it keeps the largest gradient norm in each of `KEPT` spans.

    Steps with carriers and skipped steps all stay. A record that is damaged, or in which steps may have
    been run again, is loaded whole.
    """
    files = record_files(path) if path.is_dir() else [path]
    thinned = _thinned(files[0].read_bytes()) if len(files) == 1 else None
    if thinned is None:
        return load(path)
    try:
        items = list(decode(io.BytesIO(thinned), str(path)))
    except RecordError:
        return load(path)  # which says where the damage is
    meta = {key: value for item in items if isinstance(item, dict) for key, value in item.items()}
    return join([Segment(meta, [item for item in items if not isinstance(item, dict)])], path)


def _thinned(data: bytes) -> bytes | None:
    at = len(HEADER)
    kept = [(0, at)]
    stretches: list[tuple[int, int]] = []
    while at + FRAME.size <= len(data):
        stretch = _STRETCH.match(data, at)
        end = stretch.end() if stretch else at + FRAME.size + FRAME.unpack_from(data, at)[1]
        (stretches if stretch else kept).append((at, end))
        at = end
    frames = np.frombuffer(b"".join(data[start:end] for start, end in stretches), _PLAIN)
    if len(frames) <= 4 * KEPT or (np.diff(frames["step"]) <= 0).any():
        return None
    places = np.concatenate([np.arange(start, end, _PLAIN.itemsize) for start, end in stretches])
    peaks = {span[frames["grad_norm"][span].argmax()] for span in np.array_split(np.arange(len(frames)), KEPT)}
    kept += [(places[i], places[i] + _PLAIN.itemsize) for i in {0, *peaks, len(frames) - 1}]
    return b"".join(data[start:end] for start, end in sorted(kept))
