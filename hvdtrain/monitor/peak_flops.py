"""What GPUs can compute at best, for the share of that which a run reaches."""

import re
from collections.abc import Sequence
from typing import Any

# The makers' figures for dense 16-bit matrix products, in TFLOP/s. The first match counts.
_PEAKS = {
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "G?H[128]00": 989,
    "A[18]00": 312,
    "L40S": 362,
    "L40": 181,
    "A30": 165,
    "V100-SXM[23]": 125,
    "V100-PCIE": 112,
    "T4": 65,
}


def peak_flops(ranks: Sequence[dict[str, Any]], precision: str) -> float | None:
    """Return the FLOP/s of all the job's GPUs together, or None unless each is known."""
    if precision not in ("bf16", "fp16") or not all(rank.get("gpu") for rank in ranks):
        return None
    total = 0.0
    for name in {rank["gpu"]["uuid"]: rank["gpu"]["name"] for rank in ranks}.values():
        found = (peak for key, peak in _PEAKS.items() if re.search(rf"\b{key}\b", name))
        if "MIG" in name or (peak := next(found, None)) is None:
            return None
        total += peak * 1e12
    return total
