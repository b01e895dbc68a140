"""Give a training run its model: constructed, placed, and with the weights to start from."""

import contextlib
import functools
from dataclasses import dataclass

from hvdtrain.checkpoint.replicas import broadcast_state
from hvdtrain.cli.startup import Data
from hvdtrain.config.schema import Config
from hvdtrain.data.loader import LoaderOptions
from hvdtrain.data.source import Source
from hvdtrain.distributed.memory import room_on_device
from hvdtrain.distributed.placement import Placement
from hvdtrain.distributed.world import World
from hvdtrain.training.evaluation import Evaluator
from hvdtrain.training.footprint import require_fit
from hvdtrain.training.frozen_base import FrozenBase
from hvdtrain.training.model import load_weights
from hvdtrain.training.parallel.placing import Model, construct, place
from hvdtrain.training.reference import Reference, attach_reference
from hvdtrain.training.resume import ResumeInfo
from hvdtrain.training.starting_weights import load_starting_weights


@dataclass
class ModelSetup:
    """All ranks must make the same calls."""

    world: World
    config: Config
    options: LoaderOptions

    def placed(
        self, data: Data, placements: list[Placement], cleanup: contextlib.ExitStack
    ) -> Model:
        world, config, device = self.world, self.config, self.options.device
        room = room_on_device(world, placements)
        blueprint = construct(world, config, data.metadata, device)
        require_fit(world, blueprint.task, config, room)
        with world.fail_together():
            # The task may know its parameters by identity, so ask before any is replaced.
            is_sharded = config.train.shard == "weights" and world.size > 1
            is_early = is_sharded or blueprint.initializer
            groups = blueprint.groups(config) if is_early else None
        model = place(blueprint, world, config.train, device, cleanup)
        model.groups = groups
        return model

    def load(
        self, base: FrozenBase, data: Data, resumed: ResumeInfo | None, known: Reference
    ) -> Reference:
        """Load the weights. On the way, compute the `reference_rows` that are not `known`."""
        start = functools.cache(functools.partial(self.start, base))
        saved_base = resumed.saved.take("base") if resumed else None
        if saved_base:
            base.verify(saved_base)
        if resumed:
            known = resumed.saved.take("reference") or known
        sets = data.train, *data.val.values()
        reference = attach_reference(base, sets, known, self.evaluator, start)
        if resumed:
            load_weights(base.task, resumed.saved, base.layout, self.options.device, saved_base)
        else:
            start()
        return reference

    def start(self, base: FrozenBase) -> None:
        """Give every rank the weights that a new run starts from."""
        task, train, device = base.task, self.config.train, self.options.device
        if train.init_from:
            load_starting_weights(base, train, device)
        if not base.layout.places:
            # The base's checksums have shown that every rank has the same.
            known = () if train.init_from else base.names
            state = {name: each for name, each in task.state_dict().items() if name not in known}
            broadcast_state(self.world, state, device)

    def evaluator(self, sources: dict[str, Source]) -> Evaluator:
        world, config = self.world, self.config
        with world.fail_together():
            return Evaluator(sources, world, self.options, config)
