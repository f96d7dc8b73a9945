"""All-reducing totals between watchers, on a process group that is theirs alone.

The ranks first agree through the rendezvous store that all of them have come to the same step. Only then
does any of them start a collective, so none is ever left without its partners.
"""

from __future__ import annotations

import hashlib
import json
import time
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ..reduce.parts import Slot, Value

PATIENCE = 30.0  # seconds that a rank waits for another to reach the same step
_ROLL_CALL = 1.0  # and for another to have called watch()

_Field = tuple[str, str, str, str, str, int]  # the slot, the field's name, its op, its length (-1: a scalar)


class Total(NamedTuple):
    """A value, and how it merges."""

    op: str
    value: Value


Shares = dict[Slot, dict[str, Total]]


class Apart(Exception):
    """The ranks cannot merge. All of them come to know it."""


def _ordered(values: np.ndarray) -> np.ndarray:
    """Swap between floats' bits and integers in the same order, so that a maximum keeps NaN."""
    return np.where(values < 0, values ^ np.int64(2**63 - 1), values)


def was_given_up(store: Any) -> bool:
    """Whether a roll call has already been held here, and failed."""
    return store.check(["members/verdict"]) and store.get("members/verdict") == b"False"


class Exchange:
    def __init__(self, store: Any, rank: int, world: int) -> None:
        self._store = store
        self._rank = rank
        self._world = world
        self._group: Any = None
        self._round = 0
        self._layouts: dict[bool, dict[_Field, None]] = {True: {}, False: {}}
        store.add("members", 1)

    def leave(self) -> None:
        self._store.set("left", "1")

    def close(self) -> None:
        self._group = None

    def _all_arrive(self, counter: str, seconds: float) -> bool:
        """Whether `counter` reaches the world size in time. The first rank to decide, decides for all."""
        deadline, pause = time.monotonic() + seconds, 1e-4
        while True:
            gone = time.monotonic() > deadline or self._store.check(["left"])
            complete = self._store.add(counter, 0) >= self._world
            if complete or gone:
                return self._store.compare_set(f"{counter}/verdict", "", str(complete)) == b"True"
            time.sleep(pause)
            pause = min(2 * pause, 0.02)

    def agree(self, occasion: str) -> None:
        """Begin a round, which must be for the same `occasion` on every rank."""
        if self._round == 0 and not self._all_arrive("members", _ROLL_CALL):
            raise Apart("watch() was not called on every rank with the same model and options")
        self._round += 1
        if self._store.compare_set(f"{self._round}/occasion", "", occasion) != occasion.encode():
            raise Apart("the ranks' watchers are not on the same step")

    def _barrier(self, name: str) -> None:
        self._store.add(f"{self._round}/{name}", 1)
        if not self._all_arrive(f"{self._round}/{name}", PATIENCE):
            raise Apart("another rank's watcher has stopped, or has not reached this step")

    def swap(self, note: str, peers: list[int]) -> list[str]:
        """Give a short note to `peers`, and get theirs. Every rank must call this."""
        self._store.set(f"note/{self._rank}", note)
        self._barrier("notes")
        return [self._store.get(f"note/{peer}").decode() for peer in peers if peer != self._rank]

    def reduce(self, totals: Shares, sampled: bool) -> Shares:
        """Totals over all ranks, in at most two all-reduces. A slot may be missing on any of them."""
        mine = {
            (*slot, name, total.op, len(total.value) if np.ndim(total.value) else -1): total.value
            for slot, fields in totals.items()
            for name, total in fields.items()
        }
        layout = self._shared_layout(mine, self._layouts[sampled])
        ends, sizes = [], {"sum": len(layout), "max": 0}  # the sums begin with who has which field
        for field in layout:
            buffer = "sum" if field[4] == "sum" else "max"
            ends.append((buffer, slice(sizes[buffer], sizes[buffer] + abs(field[5]))))
            sizes[buffer] += abs(field[5])
        buffers = {"sum": np.zeros(sizes["sum"]), "max": np.full(sizes["max"], -np.inf)}
        for i, (field, (buffer, place)) in enumerate(zip(layout, ends, strict=True)):
            if field in mine:
                buffers["sum"][i] = 1
                buffers[buffer][place] = -mine[field] if field[4] == "min" else mine[field]
        self._all_reduce(buffers["sum"], dist.ReduceOp.SUM)
        keys = _ordered(np.where(np.isnan(buffers["max"]), np.nan, buffers["max"]).view(np.int64))
        self._all_reduce(keys, dist.ReduceOp.MAX)
        buffers["max"] = _ordered(keys).view(np.float64)
        merged: Shares = {slot: {} for slot in totals}
        for i, (field, (buffer, place)) in enumerate(zip(layout, ends, strict=True)):
            if buffers["sum"][i]:
                value = buffers[buffer][place] * (-1 if field[4] == "min" else 1)
                merged.setdefault(Slot(*field[:3]), {})[field[3]] = Total(field[4], value[0] if field[5] < 0 else value)
        self._tidy(self._round - 1)
        return merged

    def _shared_layout(self, mine: dict[_Field, Any], layout: dict[_Field, None]) -> dict[_Field, None]:
        """Add the fields that any rank has for the first time, in the same order on every rank."""
        key = f"{self._round}/fields"
        if new := [field for field in mine if field not in layout]:
            line = json.dumps(new)
            if self._store.add(f"fields/{hashlib.sha256(line.encode()).hexdigest()}", 1) == 1:
                self._store.append(key, line + "\n")
        self._barrier("ready")
        if self._store.check([key]):
            for line in self._store.get(key).decode().splitlines():
                layout.update(dict.fromkeys(map(tuple, json.loads(line))))
        return layout

    def _all_reduce(self, array: np.ndarray, op: Any) -> None:
        if not len(array):
            return
        if self._group is None:
            # Not dist.new_group: that is itself a collective, and it renumbers the user's later groups.
            store = dist.PrefixStore("gloo", self._store)
            self._group = dist.ProcessGroupGloo(store, self._rank, self._world, timedelta(seconds=PATIENCE))
        options = dist.AllreduceOptions()
        options.reduceOp = op
        self._group.allreduce([torch.from_numpy(array)], options).wait()

    def _tidy(self, finished: int) -> None:
        if self._rank == 0:
            for name in ("occasion", "fields", "ready", "ready/verdict", "notes", "notes/verdict"):
                self._store.delete_key(f"{finished}/{name}")
