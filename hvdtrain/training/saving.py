"""Save the live state: check it first, and tell the checkpointer what it is worth."""

import logging
from dataclasses import dataclass
from typing import Any

from hvdtrain.checkpoint.checkpointer import Checkpointer
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.manifest import VERSION
from hvdtrain.checkpoint.replicas import broadcast_state, diverged_ranks
from hvdtrain.checkpoint.shards import Shard
from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.config.schema import EvalConfig
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.garbage_collection import automatic_collection
from hvdtrain.text import some
from hvdtrain.training.divergence import DivergenceGuard
from hvdtrain.training.frozen_base import FrozenBase
from hvdtrain.training.loading import load_into
from hvdtrain.training.progress import Progress
from hvdtrain.training.state import TrainingState, kind_of

log = logging.getLogger(__name__)

# These are counted, not computed, so they cannot drift.
_NEVER_DIFFER = ("progress", "plan", "frozen", "in_eval_mode", "mixture")


@dataclass
class Saver:
    """All ranks must make the same calls.

    With `repairs_replicas`, ranks that have drifted take rank 0's state, and are no error. The
    parts in `compared` are then checked beside the weights.
    """

    world: World
    state: TrainingState
    base: FrozenBase
    checkpointer: Checkpointer
    guard: DivergenceGuard
    evaluation: EvalConfig
    repairs_replicas: bool
    compared: tuple[str, ...]

    @automatic_collection(False)
    def save(self, progress: Progress) -> None:
        step = progress.step
        self._compare_replicas(step)
        self.guard.require_sound(progress)
        facts: dict[str, Any] = {
            "metric": self.evaluation.metric,
            "mode": self.evaluation.direction,
            "score": progress.scores.get(step),
            # Scores of earlier steps are of another set or metric.
            "scores_from": min(progress.scores, default=step),
            "evaluation_due": progress.evaluation_due,
        }
        if self.base.names:
            self.state.constants["base"] = base = self.base.unchanged()
            facts |= {"format": VERSION} if base else {}
        if self.state.layout.is_sharded:
            self.checkpointer.save_shards(step, self.state.view(), facts)
        else:
            self.checkpointer.save(step, self.state.view, facts)

    def _compare_replicas(self, step: int) -> None:
        world, state = self.world, self.state
        tensors = state.weights()
        if self.repairs_replicas and not state.layout.is_sharded:
            compared = [name for name in state.parts if kind_of(name) in self.compared]
            more = Snapshot.view({}, state.of_parts(compared)).tensors
            tensors |= {name.removeprefix("state."): tensor for name, tensor in more.items()}
        ranks, names = diverged_ranks(world, tensors)
        if not ranks:  # with train.shard_within=host, each shard has replicas too
            parts = {name: each.part for name, each in tensors.items() if isinstance(each, Shard)}
            ranks, names = diverged_ranks(world, parts, state.layout.places)
        if not ranks:
            return
        names = [name.partition("#")[0] for name in names]
        what = "weights" if state.weights().keys() & set(names) else "states"
        fault = (
            f"At step {step} the {what} on {world.name(*ranks)} differ from the other ranks' in "
            f"{some(names, 4)}"
        )
        if not self.repairs_replicas:
            raise SharedError(
                f"{fault}, so this step is not saved. Code that changes parameters outside the "
                "optimizer does that, and so does faulty hardware. Keep such state in buffers, and "
                "clip weights in a hook's on_step."
            )
        log.warning(
            f"{fault}, since different hardware rounds differently. All ranks now take rank 0's "
            "values."
        )
        if state.layout.is_sharded:
            self._take_first_shards()
        else:
            self._take_rank_0s_state()

    def _take_first_shards(self) -> None:
        """Give every rank the first host's shards, and rank 0's copy of what is whole."""
        world, state = self.world, self.state
        parts = {n: state.to_save(n, each) for n, each in state.of_parts(state.large).items()}
        live = Snapshot.view(state.weights(), parts)
        for tensors in (live.weights, live.tensors):
            broadcast_state(world, tensors)
            for shard in (each for each in tensors.values() if isinstance(each, Shard)):
                shard.fill(world, shard.gather(world))

    def _take_rank_0s_state(self) -> None:
        """As a resume would, so that the ranks go on alike whether or not there is one."""
        world, state = self.world, self.state
        names = [name for name in state.parts if name not in _NEVER_DIFFER]
        own = Snapshot.of(state.weights(), state.of_parts(names)) if world.rank == 0 else None
        shared = SharedSnapshot.of(world, own)
        assert shared
        load_into(state.task, shared.take_weights(state.weights(), state.device))
        state.load(shared, names)
