"""Report skipped steps and unreadable examples, and end the run when there are too many."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from hvdtrain.config.schema import TrainConfig
from hvdtrain.data.reading import RETRIED
from hvdtrain.data.source import Source
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.errors import MAY_PASS
from hvdtrain.text import plural, some
from hvdtrain.training.control import Decision
from hvdtrain.training.parallel.fixed_point import largest_term
from hvdtrain.training.progress import Progress
from hvdtrain.training.step import StepResult
from hvdtrain.training.stream import AssignedStep

log = logging.getLogger(__name__)

_ZERO_GRADIENT = (
    "Check that the loss depends on the weights: .item(), .detach(), torch.tensor(), argmax and "
    "no_grad cut it off from them."
)


@dataclass
class SkipReporter:
    world: World
    source: Source
    train: TrainConfig
    # Each phase's optim.skip_norm, by its name.
    skip_norms: dict[str, float | None]
    max_unreadable: int
    # Says how to go back to the last good checkpoint.
    way_back: Callable[[], str]
    # The last that has run, which is the one at fault if any is.
    _last_phase: str = ""

    def report(self, step: AssignedStep, result: StepResult, progress: Progress) -> None:
        """Count in `progress` what the step has skipped."""
        if result.unreadable:
            self._report_unreadable(result.unreadable, progress)
        decision, self._last_phase = result.decision, [*result.phases][-1]
        self._note_learning(result, progress)
        for name, (own, _) in result.phases.items():
            if name:
                self._note_phase(name, own, progress)
        if not decision.skipped:
            progress.bad_in_a_row = 0
            return
        progress.skipped += 1
        if decision.skipped == "empty":
            log.warning(
                f"Step {step.number} is skipped: its count is zero (the number of examples or "
                "tokens that loss returns)."
            )
        elif decision.skipped != "overflow":
            progress.bad_in_a_row += 1
            log.warning(self._describe(step, decision))
            own_count = progress.phases.get(self._last_phase, {}).get("bad_in_a_row", 0)
            if (count := max(progress.bad_in_a_row, own_count)) >= self.train.max_bad_steps:
                advice = (
                    f" If the run has diverged: {self.way_back()}" if progress.has_learnt else ""
                )
                raise SharedError(
                    f"{plural(count, 'step')} in a row had a "
                    f"{self._fault(decision)}, up to step {step.number} (train.max_bad_steps). "
                    f"Check the examples named above, lower optim.lr, or set optim.clip_norm."
                    + advice
                )

    def require_learning(self, decision: Decision, progress: Progress) -> None:
        """Fail a run in which no step has changed the weights. `decision` is the latest step's."""
        if progress.has_learnt:
            return
        if decision.skipped == "empty":
            cause = "its count was zero. Check the labels, and the count that loss returns."
        elif decision.skipped == "overflow":
            cause = "its gradient overflowed in fp16. Train for longer, or in bf16."
        elif decision.skipped:
            cause = f"it had a {self._fault(decision)}. Check the examples named above."
        else:
            cause = f"its gradient was zero. {_ZERO_GRADIENT}"
        raise SharedError(
            f"Nothing has been learnt in {plural(progress.step, 'step')}. In the last step, "
            f"{cause}",
            2,
        )

    def warn_of_idle_phases(self, progress: Progress) -> None:
        """At the run's end."""
        for name in filter(None, self.skip_norms):
            if not progress.phases.get(name, {}).get("has_learnt"):
                log.warning(
                    f"The phase {name} has had no gradient in the whole run. Check "
                    f"phases.{name}.every, and that its loss depends on its params."
                )

    def _note_phase(self, name: str, decision: Decision, progress: Progress) -> None:
        start = {"has_learnt": 0, "bad_in_a_row": 0, "idle_in_a_row": 0}
        counts = progress.phases.setdefault(name, start)
        if decision.skipped:
            counts["bad_in_a_row"] += decision.skipped not in ("empty", "overflow")
            return
        counts["has_learnt"] |= bool(decision.grad_norm)
        counts["bad_in_a_row"] = 0
        counts["idle_in_a_row"] = 0 if decision.grad_norm else counts["idle_in_a_row"] + 1
        if counts["idle_in_a_row"] == self.train.max_bad_steps:
            log.warning(
                f"The phase {name} has had a gradient of zero {counts['idle_in_a_row']} times in "
                f"a row, up to step {progress.step}. Check phases.{name}.params. {_ZERO_GRADIENT}"
            )

    def _note_learning(self, result: StepResult, progress: Progress) -> None:
        if (decision := result.decision).is_bad:
            return
        if any(own.grad_norm and not own.skipped for own, _ in result.phases.values()):
            progress.has_learnt, progress.idle_in_a_row = True, 0
            return
        progress.idle_in_a_row += 1
        if progress.idle_in_a_row == self.train.max_bad_steps:
            self.require_learning(decision, progress)
            if not decision.skipped:
                log.warning(
                    f"The gradient has been zero for {plural(progress.idle_in_a_row, 'step')}, "
                    f"up to step {progress.step}. {_ZERO_GRADIENT}"
                )

    def _report_unreadable(self, reasons: dict[int, str], progress: Progress) -> None:
        known = progress.unreadable
        for index, reason in sorted(reasons.items()):
            if (name := self.source.name(index)) not in known:
                known[name] = reason
                log.warning(f"Example {name} is unreadable, and is skipped ({reason}).")
        if len(known) > self.max_unreadable:
            problem = (
                f"{self.source.where} has {plural(len(known), 'unreadable example')}, more than "
                f"loader.max_unreadable={self.max_unreadable}: {some(known)}."
            )
            if any(reason.endswith(RETRIED) for reason in reasons.values()):
                raise SharedError(f"{problem} {MAY_PASS}")
            raise SharedError(
                f"{problem} Fix or remove them, or raise loader.max_unreadable.", exit_status=2
            )

    def _fault(self, decision: Decision) -> str:
        name = self._last_phase
        where = f" in the phase {name}" if name else ""
        if decision.skipped == "norm":
            return f"gradient norm over optim.skip_norm={self.skip_norms[name]:g}{where}"
        return f"non-finite {decision.skipped}{where}"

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
