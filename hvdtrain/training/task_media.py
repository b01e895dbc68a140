"""Choose, among the text and images that a task logs on all ranks, those that are kept."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from hvdtrain.distributed.world import World
from hvdtrain.media import Media, encoded
from hvdtrain.task import Task

# A kind and a name.
Key = tuple[str, str]


class MediaCollector:
    """Keeps, for each name, what was logged earliest in the plan. It ignores the `unwanted`."""

    def __init__(self, unwanted: Iterable[Key] = ()) -> None:
        self.unwanted = frozenset(unwanted)
        self.found: dict[Key, tuple[tuple[Any, ...], Media]] = {}

    @contextlib.contextmanager
    def listening(self, task: Task, *position: Any) -> Iterator[None]:
        """Outside this block, as when backward runs a layer again, the task's calls do nothing."""
        logged: list[Media] = []
        task.__dict__["_media_listener"] = self.unwanted, logged
        try:
            yield
        finally:
            task.__dict__["_media_listener"] = None
        for media in logged:
            if (key := media[:2]) not in self.found or position < self.found[key][0]:
                self.found[key] = position, media

    def gather(self, world: World, prefix: str) -> list[Media]:
        """Return the earliest of each name over all ranks, encoded. All must call this."""
        by_rank = world.allgather({key: position for key, (position, _) in self.found.items()})
        offers = sorted((at, rank, k) for rank, own in enumerate(by_rank) for k, at in own.items())
        owners = {key: rank for _, rank, key in reversed(offers)}
        if not owners:
            return []
        mine = [encoded(self.found[k][1], prefix) for k, r in owners.items() if r == world.rank]
        self.found = {}
        return sorted(media for theirs in world.allgather(mine) for media in theirs)


class MediaInterval:
    """Lets each name through once in every `steps` steps: the first time that it is logged."""

    PREFIX = "train/"

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._kept_at: dict[Key, int] = {}

    def unwanted(self, step: int) -> list[Key]:
        return [
            key for key, at in self._kept_at.items() if at // self._steps == step // self._steps
        ]

    def note(self, step: int, kept: list[Media]) -> None:
        self._kept_at = {key: self._kept_at[key] for key in self.unwanted(step)}
        self._kept_at |= {(each.kind, each.name.removeprefix(self.PREFIX)): step for each in kept}

    def state_dict(self) -> dict[str, Any]:
        return {"kept_at": [[*key, step] for key, step in self._kept_at.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept_at = {(kind, name): step for kind, name, step in state["kept_at"]}
