"""The largest singular values of a weight, without a decomposition on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from .moments import tensor_norms
from .parts import Max, Part, Reducer, Squares, Value

_DIRECTIONS = 48  # the result is exact for a matrix with a side this short


def spectrum(weight: Tensor) -> dict[str, Part]:
    """The matrix's Gram matrix projected on a Krylov subspace, where its top eigenvalues survive."""
    matrix = weight.flatten(1)
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    matrix = matrix if len(matrix) >= matrix.shape[1] else matrix.T
    (norm,) = tensor_norms([matrix])
    matrix = matrix / norm.clamp(min=1e-37).to(matrix.dtype)
    side = matrix.shape[1]
    if side > _DIRECTIONS:
        basis = matrix.new_zeros(_DIRECTIONS, side)
        # A fixed start without pattern; drawing one would move the user's random state.
        vector = (torch.arange(1, side + 1, device=matrix.device).to(matrix.dtype) ** 1.5).sin()
        for i in range(_DIRECTIONS):
            for _ in range(2):
                vector = vector - basis.T @ (basis @ vector)
                length = torch.linalg.vector_norm(vector)
                vector = vector / length.clamp(min=1e-30)
            # What shrinks again on the second pass is rounding noise: the subspace is exhausted.
            basis[i] = vector * (length > 0.5)
            vector = matrix.T @ (matrix @ basis[i])
        matrix = matrix @ basis.T
    return {"gram": Max((matrix.T @ matrix).flatten()), "squares": Squares(norm)}


def singular_values(totals: Mapping[str, Value]) -> np.ndarray:
    """From `spectrum`, largest first. Of a large matrix, only the first few are accurate."""
    gram = totals["gram"].reshape(math.isqrt(len(totals["gram"])), -1)
    if not np.isfinite(gram).all():
        return np.full(len(gram), np.nan)
    return np.sqrt(np.linalg.eigvalsh(gram)[::-1].clip(0) * totals["squares"])


def _finish(totals: Mapping[str, Value]) -> dict[str, Value]:
    top = singular_values(totals)[0]
    return {"weight_singular": top, **({"stable_rank": totals["squares"] / top**2} if top != 0 else {})}


SPECTRUM = Reducer("spectrum", spectrum, _finish, on="parameters")
