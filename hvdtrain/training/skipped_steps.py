"""Report skipped steps and unreadable examples, and end the run when there are too many."""

import logging
from dataclasses import dataclass

from hvdtrain.config.schema import TrainConfig
from hvdtrain.data.source import Source
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.text import plural, some
from hvdtrain.training.control import Decision
from hvdtrain.training.parallel.fixed_point import largest_term
from hvdtrain.training.progress import Progress
from hvdtrain.training.step import StepResult
from hvdtrain.training.stream import AssignedStep

log = logging.getLogger(__name__)


@dataclass
class SkipReporter:
    world: World
    source: Source
    train: TrainConfig
    skip_norm: float | None
    max_unreadable: int

    def report(self, step: AssignedStep, result: StepResult, progress: Progress) -> None:
        """Count in `progress` what the step has skipped."""
        if result.unreadable:
            self._report_unreadable(result.unreadable, progress)
        decision = result.decision
        if not decision.skipped:
            progress.bad_in_a_row = 0
            return
        progress.skipped += 1
        if decision.skipped == "empty":
            log.warning(f"Step {step.number} is skipped: its count is zero.")
        elif decision.skipped != "overflow":
            progress.bad_in_a_row += 1
            log.warning(self._describe(step, decision))
            if progress.bad_in_a_row >= self.train.max_bad_steps:
                raise SharedError(
                    f"{plural(progress.bad_in_a_row, 'step')} in a row had a "
                    f"{self._fault(decision)}, up to step {step.number} (train.max_bad_steps). "
                    "Check the examples named above, lower optim.lr, or set optim.clip_norm."
                )

    def _report_unreadable(self, reasons: dict[int, str], progress: Progress) -> None:
        known = progress.unreadable
        for index, reason in sorted(reasons.items()):
            if (name := self.source.name(index)) not in known:
                known[name] = reason
                log.warning(f"Example {name} is unreadable, and is skipped ({reason}).")
        if len(known) > self.max_unreadable:
            raise SharedError(
                f"{self.source.where} has {plural(len(known), 'unreadable example')}, more than "
                f"loader.max_unreadable={self.max_unreadable}: {some(known)}. "
                "Mend or remove them, or allow more.",
                exit_status=2,
            )

    def _fault(self, decision: Decision) -> str:
        if decision.skipped == "norm":
            return f"gradient norm over optim.skip_norm={self.skip_norm:g}"
        return f"non-finite {decision.skipped}"

    def _describe(self, step: AssignedStep, decision: Decision) -> str:
        fault, bad, names = self._fault(decision), decision.bad_microbatches, self.source.names
        if self.train.exact and decision.skipped not in ("loss", "norm"):
            limit = largest_term(len(step.microbatches))
            fault += f", or a value over {limit:.1e}, the limit of train.exact"
        places = [
            f"{self.world.name(step.owners[slot])}, "
            f"examples {names(step.microbatches[slot].examples)}"
            for slot in bad[:3]
        ]
        if not places:
            examples = [index for microbatch in step.microbatches for index in microbatch.examples]
            places = [f"the sum over examples {names(examples)}"]
        rest = f"; and {len(bad) - 3} more" if len(bad) > 3 else ""
        return f"Step {step.number} is skipped for a {fault}: {'; '.join(places)}{rest}."
