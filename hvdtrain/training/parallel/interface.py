"""What the step asks of a way to keep replicas together. Every rank makes the same calls."""

from typing import Any

from torch import Tensor

from hvdtrain.config.schema import Config
from hvdtrain.distributed.world import World
from hvdtrain.training.parallel.bucket import Bucket


class Sync:
    """Without `shares_gradients`, each rank's optimizer gets that rank's own."""

    shares_gradients = True

    def __init__(self, world: World, config: Config) -> None:
        self.world, self.settings = world, config.sync

    def before_step(self, buckets: list[Bucket]) -> None:
        pass

    def send(self, bucket: Bucket) -> None:
        """Take a bucket that is complete. Backward may still be running."""

    def receive(self, buckets: list[Bucket]) -> list[Tensor]:
        """Leave the sums in the buckets. Returns numbers for `retry_overflow`."""
        return []

    def retry_overflow(self, buckets: list[Bucket], numbers: list[float]) -> bool:
        """Return whether any bucket had to be summed again."""
        return False

    def after_step(self, buckets: list[Bucket]) -> None:
        pass

    def average_weights(self, buckets: list[Bucket]) -> None:
        """Make all replicas equal now, for an evaluation or a checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
