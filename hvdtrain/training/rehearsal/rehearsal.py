"""The rehearsal that every run makes. It costs a few forward passes."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hvdtrain.activity import phase
from hvdtrain.adapter import Adapter
from hvdtrain.checkpoint.replicas import diverged_ranks
from hvdtrain.config.schema import EvalConfig
from hvdtrain.data.plan import EVALUATION, Step
from hvdtrain.data.source import Source
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.evaluation import Evaluator, ScoringError
from hvdtrain.training.losses import JOINT
from hvdtrain.training.rehearsal import habits, joint, layers
from hvdtrain.training.rehearsal.collectives import synchronized_layers, watching_collectives
from hvdtrain.training.rehearsal.passes import carried_values
from hvdtrain.training.rehearsal.stage import RefusedError, Stage, tolerating_errors
from hvdtrain.training.rehearsal.sums import averaged_values, whole_and_parts
from hvdtrain.training.rehearsal.traces import untouched
from hvdtrain.training.selection import toggled, trainable

_MOST_EXAMPLES, _MOST_EVALUATED = 32, 4
_READING_SECONDS = 20
_UNTRAINED = (
    "This error is from a trial evaluation before the first step. If it fails only because the "
    "model is untrained, set eval.rehearse=false."
)


@dataclass
class Rehearsal:
    """All ranks must make the same calls. Each tests the task on examples of its own."""

    stage: Stage
    world: World
    # The task's method for each phase.
    methods: list[str]
    weights_kept: Callable[[], contextlib.AbstractContextManager[None]]
    # Unlike hardware rounds differently, and the first save repairs that.
    compares_replicas: bool
    findings: list[str]
    _batch: object = None

    def of_training(self, source: Source, step: Step, per_step: int) -> None:
        task, world = self.stage.task, self.world
        self.findings += [*synchronized_layers(task), *layers.hidden_parameters(task)]
        self.findings += habits.uncalled_methods(task, self.stage.method)
        self.findings += joint.unused_joint_loss(task, self.methods)
        drifting = list(layers.self_changing_layers(task))
        if drifting and world.size > 1:
            raise SharedError(drifting[0], exit_status=2)
        self.findings += drifting
        examples = self._examples(source, step)
        groups, batches = whole_and_parts(examples), []
        stages = [replace(self.stage, method=method) for method in dict.fromkeys(self.methods)]
        passes = per_step * self.stage.loader_options.split
        with self._weights_kept("step"):
            with untouched(task):
                with world.fail_together(), tolerating_errors():
                    batches = self.stage.batches(source, step.epoch, groups)
                    self._batch = batches[0]
                for stage in stages:
                    with world.fail_together(), tolerating_errors():
                        self._forward(stage, batches[0])
                self._compare_replicas("A training step's")
            with world.fail_together():
                with tolerating_errors(), untouched(task):
                    self.findings += habits.clipping_hooks(task)
                with tolerating_errors():
                    # The first two parts are most likely to have one shape.
                    for finding in carried_values(stages, batches[1], batches[2]):
                        if passes > 1:
                            raise RefusedError(finding)
                        self.findings.append(finding)
                for stage in stages:
                    self._test_loss(stage, batches, list(map(len, groups)), passes)

    def of_evaluation(self, evaluator: Evaluator, settings: EvalConfig, is_first: bool) -> None:
        if not evaluator.sources:
            return
        self.findings += settings.doubts()
        if not settings.rehearse:
            return
        trains = False
        with self._weights_kept("evaluation"), untouched(self.stage.task):
            with self.world.fail_together():
                if is_first:
                    evaluator.read_examples(_READING_SECONDS)
                # An evaluation may count on what a training pass leaves, such as a bank of keys.
                with tolerating_errors():
                    self.stage.loss(self._batch)
                    trains = True
                with tolerating_errors(), self.stage.evaluating():
                    self._test_statistics(evaluator)
            try:
                self._evaluate(evaluator, settings.metric)
            except SharedError as error:
                if error.exit_status == 2:
                    raise
                if not any(self.world.allgather(trains)):
                    return  # the fault is not the evaluation's, and step 1 names its examples
                raise SharedError(f"{str(error).rstrip()}\n{_UNTRAINED}", 2) from None
            self._compare_replicas("An evaluation's")

    def of_adapter(self) -> None:
        """This comes last, since an adapter learns from the trials what its model asks for."""
        if isinstance(task := self.stage.task, Adapter):
            with self.world.fail_together():
                self.findings += task.unhonoured()

    def _examples(self, source: Source, step: Step) -> list[int]:
        """Return no more than fit in memory at once, but two if the step has them."""
        ordered = step.microbatches[self.world.rank % len(step.microbatches) :] + step.microbatches
        piece = -(-len(ordered[0].examples) // self.stage.loader_options.split)
        siblings = source.siblings(ordered[0].examples[0])
        alike = [each for each in ordered if source.siblings(each.examples[0]) == siblings]
        examples = dict.fromkeys(index for each in alike[:2] for index in each.examples)
        return list(examples)[: min(max(piece, 2), _MOST_EXAMPLES)]

    def _test_loss(
        self, stage: Stage, batches: list[object], sizes: list[int], passes: int
    ) -> None:
        """`passes` is the number of forward passes that the step's microbatches need."""
        with tolerating_errors():
            self.findings += layers.drifting_parameters(stage, batches[0])
        if passes > 1:
            with tolerating_errors():
                self._test_buffers(joint.embedding_stage(stage), batches[0], batches[1])
        if stage.method != JOINT:
            with tolerating_errors(), stage.training_steadily():
                method = f"{stage.name}.{stage.method}"
                self.findings += averaged_values(method, stage.loss, batches, sizes)
            return
        with tolerating_errors():
            for finding in joint.unrepeatable_rows(stage, batches[0]):
                if passes > self.world.size:
                    raise RefusedError(finding)
                self.findings.append(finding)
        with tolerating_errors():
            self.findings += joint.averaged_joint_loss(stage, batches[0])

    def _forward(self, stage: Stage, batch: object) -> None:
        task = stage.task
        parameters, buffers = set(task.parameters()), layers.buffer_names(task)
        before = trainable(task)
        with watching_collectives(self.findings, refuse=self.world.size > 1):
            stage.loss(batch)
        if len(self.methods) > 1 and (problem := toggled(task, stage.method, before)):
            raise RefusedError(problem)
        layers.check_same_tensors(task, parameters, buffers)

    def _test_buffers(self, stage: Stage, batch: object, other: object) -> None:
        self.findings += layers.badly_averaged_buffers(stage, batch, other)
        for finding in layers.late_buffers(stage, batch, other):
            if self.world.size > 1:
                raise RefusedError(finding)
            self.findings.append(finding)

    def _test_statistics(self, evaluator: Evaluator) -> None:
        if type(self.stage.task).statistics is Task.statistics:
            return
        name, source = next(iter(evaluator.sources.items()))
        # The shortest, since an untrained model may decode them slowly.
        groups = whole_and_parts(evaluator.plans[name].order[-_MOST_EVALUATED:].tolist())
        batches = self.stage.batches(source, EVALUATION, groups)
        with watching_collectives(self.findings, refuse=self.world.size > 1):
            self.stage.statistics(batches[-1])
        method, sizes = f"{self.stage.name}.statistics", list(map(len, groups))
        self.findings += averaged_values(method, self.stage.statistics, batches, sizes)

    def _evaluate(self, evaluator: Evaluator, metric: str) -> None:
        task = self.stage.task
        try:
            evaluator.score(evaluator.run(task, sample=True)[0], metric)
        except ScoringError:
            # A score such as AUROC may need more than a sample, or a model that has learnt.
            try:
                evaluator.score(evaluator.run(task)[0], metric)
            except ScoringError as error:
                last = str(error).splitlines()[-1]
                if not re.match(r"[\w.]*(ZeroDivision|Value|Statistics|Index)Error", last):
                    raise
                self.findings.append(
                    f"{self.stage.name}.scores fails before training ({last}). Unless training "
                    "cures that, the first evaluation will fail. Make scores handle the results of "
                    "an untrained model."
                )

    @contextlib.contextmanager
    def _weights_kept(self, what: str) -> Iterator[None]:
        with (
            phase(f"the rehearsal (a trial {what} before training)", long_running=True),
            self.weights_kept(),
        ):
            yield

    def _compare_replicas(self, whose: str) -> None:
        if not self.compares_replicas:
            return
        # Buffers are made equal after every step and evaluation.
        ranks, names = diverged_ranks(self.world, dict(self.stage.task.named_parameters()))
        if ranks:
            raise SharedError(
                f"{whose} forward pass changes the parameters {some(names, 4)}, and differently on "
                f"{self.world.name(*ranks)}, so no step could be saved. Keep such state in "
                "buffers, or change it in a hook.",
                exit_status=2,
            )
