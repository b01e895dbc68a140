"""Wire formats: how a bucket of gradients travels. `WIRES` has them by `sync.method`."""

from hvdtrain.training.parallel.wire.fp16 import Fp16Wire
from hvdtrain.training.parallel.wire.int64 import Int64Wire
from hvdtrain.training.parallel.wire.plain import Wire

WIRES: dict[str, type[Wire]] = {"ring": Wire, "fp16": Fp16Wire}

__all__ = ["WIRES", "Int64Wire", "Wire"]
