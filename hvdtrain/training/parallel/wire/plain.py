"""sync=ring: buckets are summed as they are. Other wire formats override what they change."""

from typing import Any

from torch import Tensor

from hvdtrain.distributed.world import World
from hvdtrain.training.control import Control, Totals
from hvdtrain.training.parallel.bucket import Bucket


class Wire:
    """A step calls the methods from `begin` to `retry_overflow` in this order.

    If it `scatters`, a rank gets only its own share of each bucket's sum.
    """

    scatters = False

    def __init__(self, world: World) -> None:
        self.world = world
        self._in_flight: dict[str, tuple[Tensor, object]] = {}

    def attach(self, buckets: list[Bucket]) -> None:
        """Take the model's buckets: at the start, and when a hook has frozen or thawed layers."""
        self.buckets = buckets

    def begin(self, microbatches: int, loss_scale: float) -> None:
        # The factor that the decoded sums still carry. The update divides by it.
        self.remaining_loss_scale = loss_scale

    def end_microbatch(self, bucket: Bucket) -> Tensor | None:
        """A backward pass is done with this bucket. May return whether it does not fit the wire."""
        return None

    def send(self, bucket: Bucket) -> None:
        """Start to sum a complete bucket, maybe from inside backward, in any order of buckets."""
        encoded = self.encode(bucket)
        start = self.world.reducescatter_async if self.scatters else self.world.allreduce_async
        # Horovod remembers each name's type.
        self._in_flight[bucket.name] = encoded, start(encoded, f"{bucket.name}.{encoded.dtype}")

    def encode(self, bucket: Bucket) -> Tensor:
        """Return the tensor to sum in the bucket's place."""
        return bucket.gradients()

    def receive(self, control: Control) -> None:
        """Wait for all sums. Each is decoded while the later ones travel."""
        for bucket in self.buckets:
            summed, handle = self._in_flight.pop(bucket.name)
            self.world.wait(handle)
            self.decode(bucket, summed)

    def decode(self, bucket: Bucket, summed: Tensor) -> None:
        """Leave the sum in the bucket's `own`, without waiting for the device."""

    def retry_overflow(self, totals: Totals) -> bool:
        """Sum again what did not fit, and return whether there was any."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` may be another format's, since `sync` may change on a resume."""
