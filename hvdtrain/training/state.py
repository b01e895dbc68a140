"""All that a checkpoint holds, as live objects by name."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from hvdtrain.checkpoint.format import Snapshot, weights_sha256
from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.task import Task
from hvdtrain.training.layout import Layout


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


def kind_of(part: str) -> str:
    """A phase's parts are named KIND/PHASE."""
    return part.partition("/")[0]


@dataclass
class TrainingState:
    """`constants` describe the run. A part that is None is switched off, and is saved as None.

    The names are those of the checkpoint format. The constant `base` names weights to leave out.
    """

    task: Task
    device: torch.device
    constants: dict[str, Any]
    parts: dict[str, Stateful | None]
    # The parts that grow with the model.
    large: Collection[str]
    layout: Layout
    # Of the parts that have their own: each phase divides its optimizer in its own way.
    layouts: dict[str, Layout] = field(default_factory=dict)

    def weights(self) -> dict[str, Any]:
        return self.layout.shards(self.task.state_dict())

    def weights_sha256(self) -> str:
        """All ranks must call this."""
        world = self.layout.world
        digest = weights_sha256(self.weights(), world)
        return world.broadcast_object(digest) if self.layout.places else digest

    def view(self) -> Snapshot:
        """All ranks of a sharded run must call this. Only rank 0's has the small parts."""
        contents = self.of_parts(self.large) if self.layout.world.rank else self.contents()
        contents |= {name: self.to_save(name, contents[name]) for name in self.large}
        base = (self.constants.get("base") or {}).get("checksums", ())
        return Snapshot.view({n: w for n, w in self.weights().items() if n not in base}, contents)

    def to_save(self, name: str, state: Any) -> Any:
        """Return a part of this rank's state as one of the whole run. All ranks must call this."""
        return self.layouts.get(name, self.layout).to_save(kind_of(name), state)

    def contents(self) -> dict[str, Any]:
        """Return all but the weights, as this rank holds it and not copied."""
        return self.constants | self.of_parts(self.parts)

    def of_parts(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: (part := self.parts[name]) and part.state_dict() for name in names}

    def load(self, saved: SharedSnapshot, names: Iterable[str] | None = None) -> None:
        """Load the named parts, or all that are still in `saved`. All ranks must call this."""
        for name in names or self.parts:
            if part := self.parts[name]:
                layout = self.layouts.get(name, self.layout)
                divide = functools.partial(layout.to_divide, kind_of(name), live=part)
                state = saved.take(name, self.device, name in self.large, divide)
                if state is not None:
                    part.load_state_dict(layout.to_load(kind_of(name), state))
                del state  # before the next part arrives
