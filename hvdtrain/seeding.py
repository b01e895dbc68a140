"""Random numbers that depend on the seed and on what they are for, never on the rank."""

import hashlib
import random

import numpy as np
import torch


def derive(seed: int, purpose: str, *where: int) -> int:
    """Return a 63-bit seed whose low 32 bits, all that some generators use, are as well mixed."""
    key = " ".join(map(str, (seed, purpose, *where))).encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1


def resplit_warning(trained_with: int, seed: int) -> str:
    return (
        f"seed is {seed}, but the model was trained with seed={trained_with}. If your datasets "
        "split their examples at random, as random_split does without a generator of its own, "
        "data.val now holds training examples, and its scores are too good."
    )


def reseed(value: int, device: torch.device | None = None) -> None:
    """Seed torch, numpy and `random`, and the generator of `device` if it is a GPU."""
    # Not torch.manual_seed: it takes 184 µs and reseeds every GPU.
    torch.default_generator.manual_seed(value)
    np.random.seed(value >> 31)
    random.seed(value)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)
