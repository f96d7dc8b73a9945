"""The largest singular values of a weight, without a decomposition on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from .batches import Result
from .memory import single_dtype, wide_dtype
from .moments import squares

_DIRECTIONS = 48  # the result is exact for a matrix with a side this short


def gram_size(weight: Tensor) -> int:
    return min(len(weight), weight.numel() // len(weight), _DIRECTIONS) ** 2


def spectrum(weight: Tensor) -> Result:
    """The matrix's Gram matrix projected on a Krylov subspace, where its top eigenvalues survive."""
    matrix = weight.flatten(1)
    matrix = matrix.to(single_dtype(matrix))
    matrix = matrix if len(matrix) >= matrix.shape[1] else matrix.T
    (total,) = squares([matrix])
    norm = torch.as_tensor(total, dtype=wide_dtype(matrix.device), device=matrix.device).sqrt()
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
    return [total, (matrix.T @ matrix).flatten()]
