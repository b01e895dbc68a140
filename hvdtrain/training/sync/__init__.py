"""How replicas agree: one file for each choice of `sync=`, behind `Sync`."""

from hvdtrain.training.sync.fp16 import HalfRing
from hvdtrain.training.sync.interface import Sync
from hvdtrain.training.sync.local import LocalSteps
from hvdtrain.training.sync.ring import Ring

METHODS: dict[str, type[Sync]] = {"ring": Ring, "fp16": HalfRing, "local": LocalSteps}
