"""Merging one step's totals across the ranks of a `torch.distributed` job, off the training thread."""

from __future__ import annotations

import hashlib
import json
import os
import queue
import threading
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from ..reduce.meter import Meter
from ..reduce.parts import Slot, Totals
from ..reduce.transfer import Transfer
from . import private
from .exchange import PATIENCE, Apart, Exchange, Shares, Total, was_given_up
from .rounds import REPLICATED, SHARDED
from .sites import ParameterSite

_LIKENESS = Slot("step", "likeness", "")
_joined: Counter[str] = Counter()


@dataclass
class Merged:
    """Totals, with the `watch/` keys that say whose they are."""

    totals: Totals
    marks: dict[str, float] = field(default_factory=dict)
    gradients_differ: bool = False


class Job(NamedTuple):
    number: int
    transfer: Transfer
    parameters: list[ParameterSite]
    sampled: bool
    peers: list[int]  # the tensor-parallel group of this rank, if any


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _meeting_place(identity: str) -> Any:
    """A corner of the rendezvous store that the next watcher of this identity finds on every rank."""
    store = private.default_store()
    # A connection of our own: the user's may be held by one of their blocking calls.
    store = store.clone() if hasattr(store, "clone") else store
    name = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    while True:
        _joined[name] += 1
        place = dist.PrefixStore(f"wandb_watch/{name}/{_joined[name]}", store)
        if not was_given_up(place):  # by an earlier watcher that only some ranks had
            return place


class Ranks:
    """This watcher's link to its twins. Once they cannot merge, `apart` says why, and totals stay local."""

    def __init__(self, identity: str, meter: Meter) -> None:
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.apart: str | None = None
        self._meter = meter
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Merged]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        try:
            self._exchange = Exchange(_meeting_place(identity), self.rank, self.world)
        except Exception as error:
            self.apart = f"the rendezvous store cannot be used ({error})"

    def submit(self, job: Job) -> Future[Merged]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="wandb_watch ranks", daemon=True)
            self._thread.start()
        future: Future[Merged] = Future()
        self._jobs.put((job, future))
        return future

    def result(self, future: Future[Merged] | None, transfer: Transfer) -> Merged:
        if future is not None:
            try:
                return future.result(3 * PATIENCE)
            except Exception as error:
                self._part(str(error) or "another rank did not answer")
        return Merged(transfer.totals(), {"watch/rank": float(self.rank)})

    def close(self) -> None:
        self._part("the watcher is closed")
        self._jobs.put(None)
        if self._thread is not None:
            self._thread.join(PATIENCE)

    def _part(self, reason: str) -> None:
        if self.apart is None:
            self.apart = reason
            with suppress(Exception):  # the store goes with rank 0, which may have ended
                self._exchange.leave()

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            job, future = item
            try:
                if self.apart is not None:
                    raise Apart(self.apart)
                with np.errstate(all="ignore"):
                    future.set_result(self._merge(job))
            except Exception as error:
                self._part(str(error))
                future.set_exception(error)
        self._exchange.close()

    def _merge(self, job: Job) -> Merged:
        own = job.transfer.totals()
        totals = {
            slot: {name: Total(job.transfer.op(slot, name), value) for name, value in fields.items()}
            for slot, fields in own.items()
        }
        self._exchange.agree(f"{job.number} {job.sampled}")
        copies = {site.name: self.world / site.shards for site in job.parameters if site.shards}
        shared = self._activations(job, {slot: f for slot, f in totals.items() if slot.on == "activations"})
        for slot, fields in totals.items():
            if slot == SHARDED:
                shared[slot] = _divided(fields, np.array([copies.get(site.name, 1) for site in job.parameters]))
            elif slot.on not in ("activations", "step") and slot.site in copies:
                shared[slot] = _divided(fields, copies[slot.site])
        if job.sampled:
            shared[_LIKENESS] = _likeness(totals, copies)
        reduced = self._exchange.reduce(shared, job.sampled)
        likeness = reduced.pop(_LIKENESS, {})
        if _differ(likeness, "weights"):
            raise Apart("the ranks hold different weights, as pipeline stages or separate models do")
        merged = {slot: {name: total.value for name, total in fields.items()} for slot, fields in reduced.items()}
        return Merged({**own, **merged}, {"watch/ranks": float(self.world)}, _differ(likeness, "gradients"))

    def _activations(self, job: Job, totals: Shares) -> Shares:
        """This rank's share. Tensor-parallel peers hold the same activation, or each a part of it."""
        group = max(len(job.peers), 1)
        for slot, fields in totals.items():
            if slot.reducer == "activ_grad":  # each rank's loss is the mean over its own batch only
                totals[slot] = {**fields, "scale": Total("max", np.float64(self.world / group))}
        if not job.sampled or not job.peers:
            return totals
        prints = {"/".join(slot): _fingerprint(fields) for slot, fields in totals.items()}
        theirs = [json.loads(note) for note in self._exchange.swap(json.dumps(prints), job.peers)]
        shares = {}
        for (slot, fields), (name, mine) in zip(totals.items(), prints.items(), strict=True):
            if all(np.isclose(other.get(name, np.inf), mine, rtol=1e-9, atol=0, equal_nan=True) for other in theirs):
                shares[slot] = _divided(fields, group)
            elif self._meter.reducers[slot.on, slot.reducer].per_feature:
                shares[slot] = {key: _placed(t, job.peers.index(self.rank), group) for key, t in fields.items()}
            else:
                shares[slot] = fields
        return shares


def _divided(fields: dict[str, Total], copies: float | np.ndarray) -> dict[str, Total]:
    """The share of a rank that is one of several with the same values."""
    return {name: Total(t.op, t.value / copies) if t.op == "sum" else t for name, t in fields.items()}


def _placed(total: Total, index: int, count: int) -> Total:
    """A vector over this rank's features, in its place among those of all `count` ranks."""
    if not np.ndim(total.value):
        return total
    whole = np.full((count, len(total.value)), {"sum": 0.0, "max": -np.inf, "min": np.inf}[total.op])
    whole[index] = total.value
    return Total(total.op, whole.ravel())


def _fingerprint(fields: dict[str, Total]) -> float:
    return float(sum(np.sum(total.value) for total in fields.values()))


def _likeness(totals: Shares, sharded: dict[str, float]) -> dict[str, Total]:
    """Numbers that are equal on all ranks if the plain parameters are true replicas."""
    weights = [f["squares"].value for s, f in totals.items() if s.reducer == "weight" and s.site not in sharded]
    sums = {"weights": sum(weights)} if weights else {}
    if REPLICATED in totals:
        sums["gradients"] = totals[REPLICATED]["squares"].value.sum()
    return {f"{name} {op}": Total(op, value) for name, value in sums.items() for op in ("max", "min")}


def _differ(likeness: dict[str, Total], name: str) -> bool:
    if f"{name} max" not in likeness:
        return False
    return bool(likeness[f"{name} max"].value > likeness[f"{name} min"].value * (1 + 1e-9))
