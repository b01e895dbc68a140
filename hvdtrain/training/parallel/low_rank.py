"""One gradient's low-rank approximation with error feedback (Vogels et al. 2019).

With M the sum over the ranks of gradient + error, a step is one power iteration:

    P = orthonormal(M query)      Q = Mᵀ P      M ≈ P Qᵀ      the next query is Q

Both products are linear in M, so ranks can sum P and Q in place of M, and it makes no difference
how M is spread over them. What P Qᵀ leaves out is the error that the next step starts with.
"""

import math

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.data.transfer import sent
from hvdtrain.seeding import derive
from hvdtrain.training.parallel.bucket import sum_dtype
from hvdtrain.training.strides import dense_strides

# The share of fixed random directions in each query. Without them, a gradient of too low a rank
# would leave the query to rounding, and one of zero would leave none.
_RANDOM_SHARE = 0.01
# Directions whose square is this far below the whole are rounding, and fade out.
_DAMPING = 1e-12


def matrix_shape(parameter: Tensor, rank: int) -> tuple[int, int] | None:
    """Return its rows and columns in memory's order, if the factors take at most half its bytes."""
    axes = zip(dense_strides(parameter), parameter.shape, strict=True)
    rows = max(((stride, size) for stride, size in axes if size > 1), default=(1, 1))[1]
    columns = parameter.numel() // rows
    return (rows, columns) if 2 * rank * (rows + columns) <= rows * columns else None


def factor_elements(parameter: Tensor, rank: int) -> int:
    """Return how many numbers travel for its gradient."""
    shape = matrix_shape(parameter, rank)
    return rank * sum(shape) if shape else parameter.numel()


class LowRank:
    """`error` is this rank's part of what has not been applied, in units of a mean gradient.

    P, Q and `query` are kept transposed: a CPU multiplies by a few rows up to five times as fast.
    """

    def __init__(self, name: str, parameter: Parameter, shape: tuple[int, int], rank: int) -> None:
        self.rows, self.columns = shape
        dtype, device = sum_dtype(parameter), parameter.device
        self.flat_error = torch.zeros(parameter.numel(), dtype=dtype, device=device)
        self.error = self.flat_error.as_strided(parameter.shape, dense_strides(parameter))
        self._error = self.flat_error.view(shape)
        generator = torch.Generator().manual_seed(derive(0, f"query {name}"))
        random = torch.randn(rank, self.columns, generator=generator, dtype=dtype, device="cpu")
        random *= _RANDOM_SHARE / math.sqrt(self.columns)
        self._random = sent(random, device)
        self.query = self._random.clone()

    def bind(self, part: Tensor, left: Tensor, right: Tensor) -> None:
        """Take the flat memory of the gradient, of P and of Q."""
        self._matrix = part[: self.rows * self.columns].view(self.rows, self.columns)
        self._left, self._right = left.view(-1, self.rows), right.view(-1, self.columns)

    def write_left(self, weight: float) -> None:
        """`weight` turns the error into the gradient's units. Here an estimate will do."""
        torch.mm(self.query, self._matrix.T, out=self._left)
        self._left.addmm_(self.query, self._error.T, alpha=weight)

    def write_right(self, weight: Tensor) -> None:
        """Once P is summed."""
        self._left.copy_(_orthonormal(self._left))
        self._matrix.addcmul_(self._error, weight)
        self._own_right = self._left @ self._matrix
        self._right.copy_(self._own_right)

    def norm(self) -> Tensor:
        """Once Q is summed: the approximation's norm, which is Q's."""
        return torch.linalg.vector_norm(self._right, dtype=torch.float64)

    def commit(self, norm: float, scale: float) -> None:
        """Put the approximation in the gradient's place, and keep the rest times `scale`."""
        left, own = self._left.T, self._own_right
        torch.addmm(self._matrix, left, own, beta=scale, alpha=-scale, out=self._error)
        torch.mm(left, self._right, out=self._matrix)
        torch.add(self._random, self._right, alpha=1 / norm if norm > 1e-30 else 0, out=self.query)


def _orthonormal(rows: Tensor) -> Tensor:
    """By Cholesky, which keeps zeros, has no choice of sign, and waits for no device."""
    wide = rows.double()
    gram = wide @ wide.T
    gram.diagonal().add_(gram.trace().mul_(_DAMPING).add_(1e-300))
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, wide, upper=False)
