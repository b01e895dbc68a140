"""What the step asks of a way to spread a model over ranks."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from hvdtrain.training.control import Control, Totals
from hvdtrain.training.layout import Layout
from hvdtrain.training.optim.optimizer import ScheduledOptimizer


class Parallel(Protocol):
    """Owns the gradients' memory and every collective on it.

    A step calls the methods from `begin` to `end` in this order. Every rank makes the same calls,
    except that `backward` is only for a round in which it has work.
    """

    layout: Layout

    def begin(self, control: Control, loss_scale: float) -> None: ...

    def round(self, last: bool) -> AbstractContextManager[None]:
        """All ranks enter, with work or without. After the last, all sums are under way."""

    def backward(self, loss: Tensor, slot: int, record_norm: bool, last_piece: bool) -> None:
        """Add a piece's gradient. With `record_norm`, the control may get its microbatch's norm."""

    def reduce(self) -> None:
        """Finish the sums. What the host needs of them is added to the control."""

    def gradient_norm(self, totals: Totals) -> float:
        """Return the summed gradient's norm, without the loss scale; the same on all ranks.

        A sum that has overflowed on the wire is repeated first.
        """

    def update(self, optimizer: ScheduledOptimizer, totals: Totals, grad_norm: float) -> None:
        """Divide by the count, clip and step. `grad_norm` is that of the mean gradient."""

    def end(self) -> None:
        """This comes after a skipped step too."""

    def equalize_weights(self) -> None:
        """Make all ranks' weights equal now, for an evaluation or a checkpoint."""

    def prepare_save(self) -> None:
        """Make rank 0's `state_dict` that of the whole run. All ranks must call this."""

    def weights_kept(self) -> AbstractContextManager[None]:
        """Between steps: undo whatever a block with no backward pass does to the weights."""

    def as_if_whole(self) -> AbstractContextManager[Any]:
        """For a hook: in this block, parameters and gradients act as whole tensors.

        Ranks may use them differently, but must all reach `world.allgather` next.
        """

    def close(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
