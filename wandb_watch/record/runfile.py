"""Reading the `run-ID.wandb` file that the W&B client writes, for which it has no public reader."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from .._compat.wandb import message_type
from .format import MAX_FRAME, RecordError

_MAGIC = b":W&B\xe1\xbe"
BLOCK = 32 * 1024
_CHUNK = struct.Struct("<IHB")  # CRC-32 of kind and data, length, kind
_WHOLE, _FIRST, _LAST = 1, 2, 4


@dataclass
class RunFile:
    """What a run logged. `exit_code` is None while it runs, or if it was killed."""

    id: str = ""
    name: str = ""
    sweep: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    exit_code: int | None = None


def find_run_file(path: Path) -> Path | None:
    """The W&B run file of a run folder, of its `files` folder, or of a record file in that."""
    folder = path if path.is_dir() else path.parent
    return next((folder.parent if folder.name == "files" else folder).glob("run-*.wandb"), None)


def _payloads(stream: IO[bytes], stop: float) -> Iterator[bytes]:
    """The messages that begin before `stop`, up to the first chunk that is cut short or damaged."""
    pieces = bytearray()
    begun = False  # a block may open with the rest of a message from the block before
    while len(pieces) <= MAX_FRAME:
        room = BLOCK - stream.tell() % BLOCK
        if room < _CHUNK.size:
            stream.read(room)
        if not begun and stream.tell() >= stop:
            return
        head = stream.read(_CHUNK.size)
        if len(head) < _CHUNK.size:
            return
        crc, length, kind = _CHUNK.unpack(head)
        data = stream.read(length)
        if zlib.crc32(data, zlib.crc32(bytes([kind]))) != crc:
            return
        if kind in (_WHOLE, _FIRST):
            pieces.clear()
            begun = True
        pieces += data
        if begun and kind in (_WHOLE, _LAST):
            begun = False
            yield bytes(pieces)


def read_messages(path: Path, blocks: range | None = None, containing: bytes = b"") -> Iterator[Any]:
    """The protobuf records in a run file, as far as it is intact.

    With `blocks`, only those that begin in these blocks of `BLOCK` bytes; with `containing`, only those
    that hold these bytes.
    """
    from google.protobuf.message import DecodeError

    Record = message_type()

    with path.open("rb") as stream:
        if not _MAGIC.startswith(stream.read(len(_MAGIC) + 1)[: len(_MAGIC)]):
            raise RecordError(f"{path} is not a W&B run file.")
        if blocks is not None and blocks.start:
            stream.seek(blocks.start * BLOCK)
        payloads = _payloads(stream, float("inf") if blocks is None else blocks.stop * BLOCK)
        try:
            yield from (Record.FromString(payload) for payload in payloads if containing in payload)
        except DecodeError:
            return


def windows(path: Path, count: int) -> list[range]:
    """About `count` short stretches of blocks, spread over the file and with its end. Of a small file, all."""
    blocks = path.stat().st_size // BLOCK + 1
    starts = range(0, blocks - 4, max(blocks // count, 2))  # two blocks are likely to hold the start of a row
    return [range(start, min(start + 2, blocks - 4)) for start in starts] + [range(max(blocks - 4, 0), blocks)]


def values_of(items: Any, wanted: Callable[[str], bool] | None = None) -> dict[str, Any]:
    """The keys and values of history, config or summary items. Nested keys are joined with dots."""
    values = {}
    for item in items:
        key = item.key or ".".join(item.nested_key)
        if wanted is None or wanted(key):
            try:
                values[key] = json.loads(item.value_json)
            except (ValueError, RecursionError):
                continue
    return values


def read_run_file(path: Path, wanted: Callable[[str], bool] | None = None) -> RunFile:
    """A run's identity, config and history rows; of the rows, only the keys that are `wanted`."""
    run = RunFile()
    for message in read_messages(path):
        kind = message.WhichOneof("record_type")
        if kind == "history":
            run.history.append(values_of(message.history.item, wanted))
        elif kind == "run":
            run.id, run.name, run.sweep = message.run.run_id, message.run.display_name, message.run.sweep_id
            run.config.update(values_of(message.run.config.update))
        elif kind == "config":
            run.config.update(values_of(message.config.update))
        elif kind == "exit":
            run.exit_code = message.exit.exit_code
    run.config = {key: value for key, value in run.config.items() if not key.startswith("_wandb")}
    return run
