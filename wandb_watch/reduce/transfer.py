"""The one crossing from device to host."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .parts import Partials, Slot, Totals, Value, wide_dtype


class HostCopy:
    """A vector on its way to the host. From CUDA it goes through pinned memory, and blocks nothing."""

    def __init__(self, vector: Tensor) -> None:
        self._event: Any = None
        self._pinned: Tensor | None = None
        if vector.is_cuda:
            self._pinned = torch.empty(vector.shape, dtype=vector.dtype, device="cpu", pin_memory=True)
            self._pinned.copy_(vector, non_blocking=True)
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(vector.device))
        else:
            self._array = np.empty(len(vector), np.float64 if vector.dtype == torch.float64 else np.float32)
            torch.from_numpy(self._array).copy_(vector)

    @property
    def is_async(self) -> bool:
        return self._event is not None

    def ready(self) -> bool:
        return self._event is None or self._event.query()

    def array(self) -> np.ndarray:
        if self._pinned is not None:
            self._event.synchronize()
            self._array = self._pinned.numpy().copy()
            self._pinned = None
        return self._array.astype(np.float64, copy=False)


class Transfer:
    """All of `partials`, packed into one vector per device and sent to the host."""

    def __init__(self, partials: Partials) -> None:
        self._partials = partials
        self._totals: Totals | None = None
        self._lock = threading.Lock()
        groups: dict[torch.device, dict[tuple[torch.dtype, bool], dict[int, Tensor]]] = {}
        for parts in partials.values():
            for part in parts.values():
                for piece in part.pieces:
                    if type(piece) not in (float, int) and isinstance(piece, Tensor):  # the first test is quicker
                        kinds = groups.setdefault(piece.device, {})
                        kinds.setdefault((piece.dtype, piece.ndim == 0), {})[id(piece)] = piece
        self._places: dict[int, tuple[int, int | slice]] = {}
        self._copies = [self._send(number, *group) for number, group in enumerate(groups.items())]

    def _send(
        self, number: int, device: torch.device, kinds: dict[tuple[torch.dtype, bool], dict[int, Tensor]]
    ) -> HostCopy:
        vectors, offset = [], 0
        for (_, scalars), pieces in kinds.items():
            for identity, piece in pieces.items():
                size = 1 if scalars else len(piece)
                self._places[identity] = (number, offset if scalars else slice(offset, offset + size))
                offset += size
            vectors.append((torch.stack if scalars else torch.cat)(list(pieces.values())).to(wide_dtype(device)))
        return HostCopy(vectors[0] if len(vectors) == 1 else torch.cat(vectors))

    @property
    def is_async(self) -> bool:
        return any(copy.is_async for copy in self._copies)

    def ready(self) -> bool:
        return all(copy.ready() for copy in self._copies)

    def totals(self) -> Totals:
        """The merged values. This waits for the device unless `ready()`."""
        with self._lock:
            if self._totals is None:
                self._totals = self._unpack([copy.array() for copy in self._copies])
            return self._totals

    def op(self, slot: Slot, name: str) -> str:
        """How this total merges with another process's."""
        return self._partials[slot][name].op

    def _unpack(self, arrays: list[np.ndarray]) -> Totals:
        arrived = {identity: arrays[number][place] for identity, (number, place) in self._places.items()}
        totals: Totals = {}
        with np.errstate(all="ignore"):
            for slot, parts in self._partials.items():
                fields = totals[slot] = {}
                for name, part in parts.items():
                    values: list[Value] = []
                    for piece in part.pieces:
                        if id(piece) in arrived:
                            values.append(arrived[id(piece)])
                        else:  # numpy's numbers, unlike Python's, divide by zero
                            values.append(piece if type(piece) is np.ndarray else np.float64(piece))
                    fields[name] = part.total(values)
        return totals
