"""How replicas agree: one file for each choice of `sync=`, behind `Sync`."""

from hvdtrain.training.parallel.fp16 import HalfRing
from hvdtrain.training.parallel.interface import Sync
from hvdtrain.training.parallel.local_sgd import LocalSgd
from hvdtrain.training.parallel.ring import Ring

METHODS: dict[str, type[Sync]] = {"ring": Ring, "fp16": HalfRing, "local": LocalSgd}
