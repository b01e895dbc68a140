"""Put a run's step together: each phase's objective, gradients and optimizer."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

from hvdtrain.config.phases import main_phase
from hvdtrain.config.schema import Config
from hvdtrain.data.loader import LoaderOptions
from hvdtrain.distributed.world import World
from hvdtrain.monitor.clock import Clock
from hvdtrain.training.compiling import Compiler
from hvdtrain.training.joint import JointObjective
from hvdtrain.training.losses import JOINT
from hvdtrain.training.objective import Objective
from hvdtrain.training.optim.ema import Average, Ema
from hvdtrain.training.optim.loss_scale import LossScale
from hvdtrain.training.optim.schedule_free import OptimizersAverage, has_modes
from hvdtrain.training.parallel import Parallel, build_parallels
from hvdtrain.training.parallel.buffers import Buffers
from hvdtrain.training.parallel.placing import Model
from hvdtrain.training.phases import FittedPhase
from hvdtrain.training.progress import Progress
from hvdtrain.training.state import Stateful
from hvdtrain.training.step import TrainPhase, TrainStep
from hvdtrain.training.weight_noise import WeightNoise


@dataclass
class StepSetup:
    """All ranks must make the same calls. The weights in `fixed` will never change."""

    world: World
    config: Config
    options: LoaderOptions
    model: Model
    fixed: Collection[str]
    progress: Progress

    def build(self, fitted: list[FittedPhase], cleanup: contextlib.ExitStack) -> TrainStep:
        world, config, task, device = self.world, self.config, self.model.task, self.options.device
        # A model's own optimizer is given slices, or is refused.
        kinds = [(each.selection, None if each.own else each.phase.config.optim) for each in fitted]
        parallels = build_parallels(self.model, config, kinds, device.type == "cuda", self.progress)
        for parallel in parallels:
            cleanup.callback(parallel.close)
        with world.fail_together():
            buffers = Buffers(task, world, config.train.exact)
            main = main_phase([each.phase for each in fitted])
            shared = buffers, Compiler(task, config.train)
            phases = [self._phase(*pair, *shared) for pair in zip(fitted, parallels, strict=True)]
            schedule, layout = fitted[main].schedule, parallels[main].layout
            return TrainStep(
                world=world,
                loader_options=self.options,
                phases=phases,
                main=phases[main],
                buffers=buffers,
                average=self._average(phases),
                weight_noise=WeightNoise(task, config.train, schedule, config.seed, layout),
                clock=Clock(device, world),
            )

    def _phase(
        self, fitted: FittedPhase, parallel: Parallel, buffers: Buffers, compiler: Compiler
    ) -> TrainPhase:
        config, name, method = self.config, fitted.phase.name, fitted.method
        kind, first = (JointObjective, "embed") if method == JOINT else (Objective, method)
        where = self.world, self.options.device, parallel, buffers, compiler
        return TrainPhase(
            name=name,
            method=method,
            every=fitted.phase.settings.every,
            selection=fitted.selection,
            objective=kind(self.model.task, first, name, config.train, config.seed, *where),
            parallel=parallel,
            optimizer=fitted.optimizer(parallel.layout, self.model.groups),
            loss_scale=LossScale(enabled=config.train.precision == "fp16"),
        )

    def _average(self, phases: list[TrainPhase]) -> Average | None:
        task, decay = self.model.task, self.config.train.ema_decay
        optimizers = [each.optimizer.optimizer for each in phases]
        if any(map(has_modes, optimizers)):
            return OptimizersAverage(task, optimizers, self.config)
        return Ema(task, decay, self.fixed) if decay else None


def state_of_phase(each: TrainPhase) -> dict[str, Stateful | None]:
    """Return a phase's parts of a checkpoint: `optimizer`, or `optimizer/NAME`, and so on."""
    parts: dict[str, Stateful | None] = {
        "optimizer": each.optimizer,
        "scheduler": each.optimizer.scheduler,
        "loss_scale": each.loss_scale,
        "sync": each.parallel,
    }
    return {f"{kind}/{each.name}".rstrip("/"): part for kind, part in parts.items()}
