"""sync=ring: buckets are summed as they are. Other wire formats override what they change."""

from typing import Any

from torch import Tensor

from hvdtrain.distributed.world import World
from hvdtrain.training.control import Control, Totals
from hvdtrain.training.parallel.bucket import Bucket


class Wire:
    """A step calls the methods from `begin` to `retry_overflow` in this order."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._handles: list[object] = []

    def attach(self, buckets: list[Bucket]) -> None:
        """Take the model's buckets: at the start, and when a hook has frozen or thawed layers."""
        self.buckets = buckets

    def begin(self, microbatches: int, loss_scale: float) -> None:
        # What the decoded sums will still be multiplied by.
        self.scale = loss_scale

    def end_microbatch(self, bucket: Bucket) -> Tensor | None:
        """A backward pass is done with this bucket. May return whether it does not fit the wire."""
        return None

    def send(self, bucket: Bucket) -> None:
        """Start to sum a bucket that is complete. Backward may still be running."""
        bucket.zero_unfilled()
        self.start_sum(bucket.flat, bucket.name)

    def wait(self) -> None:
        for handle in self._handles:
            self.world.wait(handle)
        self._handles.clear()

    def decode(self, control: Control) -> None:
        """Leave each sum in its bucket's `flat`, without waiting for the device."""

    def retry_overflow(self, totals: Totals) -> bool:
        """Sum again what did not fit, and return whether there was any."""
        return False

    def start_sum(self, tensor: Tensor, name: str) -> None:
        self._handles.append(self.world.start_sum(tensor, name))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` may be another format's, since `sync` may change on a resume."""
