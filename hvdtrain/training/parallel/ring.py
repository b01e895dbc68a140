"""sync=ring: every step's gradients are summed as they are."""

from torch import Tensor

from hvdtrain.training.parallel.bucket import Bucket
from hvdtrain.training.parallel.interface import Sync


class Ring(Sync):
    def send(self, bucket: Bucket) -> None:
        sums = bucket.flat if bucket.fixed is None else bucket.fixed
        bucket.handle = self.world.start_sum(sums, bucket.name)

    def receive(self, buckets: list[Bucket]) -> list[Tensor]:
        for bucket in buckets:
            self.world.wait(bucket.handle)
        return []
