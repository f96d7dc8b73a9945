"""The largest logit and the entropy of each attention head, without the full attention matrix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from . import kernels
from .memory import CPU_BLOCK, DEVICE_BLOCK
from .parts import Max, Part, Piece, Reducer, Sum, Value

QUERIES = 128  # of a longer sequence, this many evenly spaced query positions are measured
_MASKED = -1e30  # additive masks use -inf, or the lowest number of their dtype
_MASKED_HALF = -6e4


def positions(length: int, most: int) -> slice:
    """Up to `most` evenly spaced positions, ending with the last."""
    stride = -(-length // most)
    return slice((length - 1) % stride, None, stride)


def _tiles(batch: int, queries: int, per_query: int, on_cpu: bool, bands: int = 1) -> Iterator[tuple[slice, slice]]:
    """Ranges of sequences and of queries whose logits fill one block at most, with the queries in `bands`."""
    room = max(1, (CPU_BLOCK if on_cpu else DEVICE_BLOCK) // per_query)
    rows = min(room, -(-queries // bands))
    for b in range(0, batch, room // rows):
        for q in range(0, queries, rows):
            yield slice(b, b + room // rows), slice(q, q + rows)


def _heads_in_kernels(logits: Tensor, masked: float) -> tuple[Piece, Piece, Piece]:
    """Each head's largest logit, summed entropy and number of rows. Fully masked rows do not count."""
    top, entropy, _ = kernels.softmax(logits)
    seen = ~(top <= masked)
    return top.max((0, 2)), entropy.sum((0, 2), where=seen), seen.sum((0, 2), np.float64)


def _heads_in_tensors(logits: Tensor, masked: float) -> tuple[Piece, Piece, Piece]:
    """The same on any device. The logits are overwritten."""
    top = logits.amax(-1, keepdim=True)
    hidden = (top <= masked).squeeze(-1)
    # The floor keeps 0 * -inf out of the sum, and exp away from its slow range.
    shifted = logits.sub_(top).clamp_(min=-60.0)
    weights = shifted.exp()
    total = weights.sum(-1)
    entropy = total.log() - weights.mul_(shifted).sum(-1) / total
    return top.amax((0, 2, 3)), entropy.masked_fill_(hidden, 0.0).sum((0, 2)), (~hidden).sum((0, 2))


def _head_parts(tiles: Iterable[Tensor], masked: float) -> dict[str, Part]:
    """From (batch, head, query, key) logits, which may be overwritten."""
    found, heads = [], 0
    for logits in tiles:
        heads = logits.shape[1]
        found.append((_heads_in_kernels if kernels.can_read(logits) else _heads_in_tensors)(logits, masked))
    tops, entropies, rows = zip(*found, strict=True)
    return {f"top:{heads}": Max(*tops), f"entropy:{heads}": Sum(*entropies), f"rows:{heads}": Sum(*rows)}


def _four_axes(x: Tensor) -> Tensor:
    """`x` as (batch, head, position, feature). With no axis for heads there is one head."""
    return x.reshape(-1, 1, *x.shape[-2:]) if x.ndim < 4 else x.flatten(0, -4)


def _floor(dtype: torch.dtype) -> float:
    return _MASKED_HALF if dtype == torch.float16 else _MASKED


def from_projections(
    q: Tensor, k: Tensor, mask: Tensor | None = None, causal: bool = False, scale: float | None = None
) -> dict[str, Part]:
    """From the arguments of `scaled_dot_product_attention`."""
    wide = torch.promote_types(q.dtype, torch.float32)
    length, keys = q.shape[-2], k.shape[-2]
    chosen = positions(length, QUERIES)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    floor = _floor(q.dtype if mask is None else mask.dtype)
    if mask is not None:
        mask = _four_axes(mask.expand(*q.shape[:-1], keys)[..., chosen, :])
    q, k = _four_axes(q[..., chosen, :]), _four_axes(k)
    batch, heads, queries, size = q.shape
    k = k.to(wide).contiguous().expand(batch, -1, -1, -1)  # or every tile's product would copy it
    sharing = heads // k.shape[1]
    future = k.new_zeros(queries, keys if causal else 1)
    if causal:
        own = torch.arange(chosen.start, length, chosen.step, device=q.device)
        future.masked_fill_(torch.arange(keys, device=q.device) > own[:, None], -torch.inf)

    # Early queries of causal attention see few keys. Leaving out the rest pays on the CPU; a GPU wants few launches.
    bands = 2 if causal and q.is_cpu and queries >= 64 else 1

    def tiles() -> Iterator[Tensor]:
        for b, t in _tiles(batch, queries, heads * keys, q.is_cpu, bands):
            seen = slice(range(length)[chosen][t][-1] + 1 if causal else None)
            some = q[b, :, t].to(wide)
            # Query heads that share a key head are neighbours, so they multiply as one.
            grouped = some.reshape(-1, sharing * some.shape[2], size)
            ahead = future[t, seen] if sharing == 1 else future[t, seen].repeat(sharing, 1)
            logits = ahead.baddbmm(grouped, k[b, :, seen].flatten(0, 1).mT, alpha=scale).view(*some.shape[:3], -1)
            if mask is not None and mask.dtype == torch.bool:
                logits.masked_fill_(~mask[b, :, t, seen], -torch.inf)
            elif mask is not None:
                logits += mask[b, :, t, seen]
            yield logits

    return _head_parts(tiles(), floor)


def from_logits(logits: Tensor) -> dict[str, Part]:
    """From the input of an attention softmax, with the mask already in it."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    x = _four_axes(logits[..., positions(logits.shape[-2], QUERIES), :])
    tiles = _tiles(len(x), x.shape[2], x.shape[1] * x.shape[3], x.is_cpu)
    return _head_parts((x[b, :, t].to(wide, copy=True) for b, t in tiles), _floor(logits.dtype))


def _finish(totals: Mapping[str, Value]) -> dict[str, Value]:
    heads = next(iter(totals)).partition(":")[2]
    tops, entropies, rows = (totals.get(f"{name}:{heads}", ()) for name in ("top", "entropy", "rows"))
    seen = [head for head, count in enumerate(rows) if count]
    values = {f"attn_max_logit/{head}": tops[head] for head in seen if len(tops)}
    return values | {f"attn_entropy/{head}": entropies[head] / rows[head] for head in seen}


def _entropy_only(logits: Tensor) -> dict[str, Part]:
    return {name: part for name, part in from_logits(logits).items() if not name.startswith("top")}


FROM_PROJECTIONS = Reducer("attention", from_projections, _finish, per_feature=True)
FROM_LOGITS = Reducer("attention", from_logits, _finish, per_feature=True)
FROM_SHIFTED_LOGITS = Reducer("attention", _entropy_only, _finish, per_feature=True)
