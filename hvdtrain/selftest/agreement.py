"""How far a run's steps are from the CPU's. Pure logic."""

import math
from typing import Any

# The share by which a loss may differ. cuDNN may use TF32 under fp32 too.
TOLERANCES = {"fp32": 0.005, "tf32": 0.005, "bf16": 0.02, "fp16": 0.005}
# A gradient passes through twice as many roundings as its loss, and through their differences.
_GRADIENT_ALLOWANCE = 5


def disagreement(
    run: dict[str, Any], reference: dict[str, Any], other: str = "on the CPU"
) -> tuple[float, str]:
    """Return the largest relative difference, in the terms of `TOLERANCES`, and where it is."""
    pairs = {"the validation loss": (run["val"]["loss"], reference["val"]["loss"], 1)}
    for step, (ours, theirs) in enumerate(zip(run["steps"], reference["steps"], strict=True), 1):
        pairs[f"step {step}'s loss"] = (ours["loss"], theirs["loss"], 1)
        norms = (ours["grad_norm"], theirs["grad_norm"])
        pairs[f"step {step}'s gradient norm"] = (*norms, _GRADIENT_ALLOWANCE)
    differences = {
        f"{what} is {_shown(ours)}, and {other} {_shown(theirs)}": _apart(ours, theirs) / allowed
        for what, (ours, theirs, allowed) in pairs.items()
    }
    worst = max(differences, key=differences.__getitem__)
    return differences[worst], worst


def _apart(ours: float | None, theirs: float | None) -> float:
    # JSON has null for what is not finite.
    return abs(ours / theirs - 1) if ours is not None and theirs else math.inf


def _shown(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.5g}"
