"""Loading a record without most of its steps between samples, which are nearly all of its frames."""

from __future__ import annotations

import io
import re
from pathlib import Path

import numpy as np

from .format import FRAME, HEADER, LOSS_FIELD, STEP_FIELDS, RecordError, decode
from .load import Segment, join, load, record_files
from .record import Record

KEPT = 240


def _head(kind: bytes, size: int) -> bytes:
    return FRAME.pack(kind, size, 0)[:-4]


def _ordinary(with_loss: bool) -> tuple[np.dtype, re.Pattern[bytes]]:
    """The frames of an ordinary step, and a pattern for many of them in a row."""
    loss = re.escape(_head(b"V", LOSS_FIELD.size)) + b".{%d}" % (4 + LOSS_FIELD.size) if with_loss else b""
    step = re.escape(_head(b"T", STEP_FIELDS.size)) + rb".{%d}\x00" % (4 + STEP_FIELDS.size - 1)
    heads = FRAME.size + with_loss * (FRAME.size + LOSS_FIELD.size)
    fields = [("heads", f"V{heads}"), ("step", "<i8"), ("grad_norm", "<f8"), ("skipped", "?")]
    return np.dtype(fields), re.compile(b"(?:%s){1,4096}" % (loss + step), re.DOTALL)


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
    plain, pattern = _ordinary(2 * data.count(_head(b"V", LOSS_FIELD.size)) > data.count(_head(b"T", STEP_FIELDS.size)))
    kept = [(0, at)]
    stretches: list[tuple[int, int]] = []
    while at + FRAME.size <= len(data):
        stretch = pattern.match(data, at)
        end = stretch.end() if stretch else at + FRAME.size + FRAME.unpack_from(data, at)[1]
        (stretches if stretch else kept).append((at, end))
        at = end
    frames = np.frombuffer(b"".join(data[start:end] for start, end in stretches), plain)
    if len(frames) <= 4 * KEPT or (np.diff(frames["step"]) <= 0).any():
        return None
    places = np.concatenate([np.arange(start, end, plain.itemsize) for start, end in stretches])
    peaks = {span[frames["grad_norm"][span].argmax()] for span in np.array_split(np.arange(len(frames)), KEPT)}
    kept += [(places[i], places[i] + plain.itemsize) for i in {0, *peaks, len(frames) - 1}]
    return b"".join(data[start:end] for start, end in sorted(kept))
