"""Whole-number sums for `train.exact`: unlike floats, they come out the same in any order."""

import torch
from torch import Tensor

# x is held as round(x * 2^36): steps of 1.5e-11, and sums of up to 2^26 with a bit to spare.
SCALE = 2.0**36


def largest_term(microbatches: int) -> float:
    """Return the size below which `microbatches` values can be added without leaving int64."""
    return 2.0**62 / SCALE / microbatches


def to_fixed(values: Tensor, out: Tensor, microbatches: int, divisor: float = 1.0) -> Tensor:
    """Round `values / divisor` into `out`, overwriting `values`. Returns whether any did not fit.

    The check comes before the cast, because two NaNs cast to int64 add up to zero.
    """
    values.mul_(SCALE / divisor).round_()
    low, high = torch.aminmax(values)
    out.copy_(values)
    return ~(torch.maximum(-low, high) < largest_term(microbatches) * SCALE)
