"""Facts about the batch and its labels. Only ranges, shares and a hash of a few sums come of them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..reduce.memory import wide_dtype
from .notes import Notes

_SUMMED = 4096  # elements of each input that go into the fingerprint
_INPUTS = 4


def note_sums(notes: Notes, name: str, inputs: Sequence[Tensor]) -> None:
    sums = []
    for x in inputs[:_INPUTS]:
        some = x.reshape(-1)[:: x.numel() // _SUMMED | 1].to(wide_dtype(x.device))
        # Weights without a pattern tell a shuffled batch from the same one.
        sums.append(some.dot(torch.arange(1, len(some) + 1, device=x.device, dtype=some.dtype).sqrt_()))
    notes.numbers(name, sums)
    if all(x.is_floating_point() and x.ndim > 1 and len(x) > 3 for x in inputs[:_INPUTS]):
        notes.numbers(f"{name} rows", [(x[:1] != x[1:]).any().float() for x in inputs[:_INPUTS]])


def note_batch(notes: Notes, inputs: Sequence[Tensor]) -> None:
    note_sums(notes, "batch", inputs)
    x = inputs[0]
    notes.values["input"] = {"shape": list(x.shape), "floating": x.is_floating_point()}
    if x.dtype != torch.bool:
        notes.numbers("input", [each.float() for each in x.aminmax()])


def note_labels(notes: Notes, tokens: Tensor | None, kind: str, labels: Tensor, ignored: int | None) -> None:
    notes.values["labels"] = {"loss": kind, "count": labels.numel()}
    notes.numbers("labels", [each.float() for each in labels.aminmax()])
    if ignored is None or tokens is None or tokens.device != labels.device or labels.numel() % len(tokens):
        return
    length = labels.numel() // len(tokens)
    if length > 3 and tokens.shape[1] - length in (0, 1):
        labels, shares = labels.reshape(len(tokens), length), []
        for ahead in range(3):  # how often the label is the token that many places later
            later = tokens[:, ahead : ahead + length]
            own = labels[:, : later.shape[1]]
            shares.append((own == later).sum() / (own != ignored).sum())
        notes.numbers("label_offsets", shares)


def fingerprint(sums: np.ndarray) -> int:
    """48 bits, which a float holds exactly, and from which the sums cannot be read."""
    return int.from_bytes(hashlib.sha256(sums.tobytes()).digest()[:6], "little")


def describe(values: dict[str, Any], numbers: dict[str, np.ndarray]) -> None:
    values |= {name: fingerprint(numbers[name]) for name in ("batch", "first_layers") if name in numbers}
    if "first_layers" in numbers:
        values["first_layers_finite"] = bool(np.isfinite(numbers["first_layers"]).all())
    if "input" in numbers:
        values["input"] |= dict(zip(("low", "high"), numbers["input"].tolist(), strict=True))
    if (differ := numbers.get("batch rows" if "batch" in numbers else "first_layers rows")) is not None:
        values["rows_alike"] = not differ.any()
    if "labels" in numbers:
        values["labels"] |= dict(zip(("low", "high"), numbers["labels"].tolist(), strict=True))
    if "label_offsets" in numbers:
        values["labels"]["offsets"] = numbers["label_offsets"].tolist()
