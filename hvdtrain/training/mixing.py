"""How far each source of a mixture has come, and its loss."""

import logging
from typing import Any, TypeGuard

from hvdtrain.data.plan import EpochPlan, Step
from hvdtrain.data.plan.mixture import MixturePlan
from hvdtrain.training.control import Totals
from hvdtrain.training.progress import Progress
from hvdtrain.training.resume import ResumeInfo

log = logging.getLogger(__name__)


def _is_mixture(plan: EpochPlan) -> TypeGuard[MixturePlan]:
    """A single dataset with weights has such a plan too, but its passes are the epochs."""
    return isinstance(plan, MixturePlan) and bool(plan.sources[0].name)


def continue_plan(plan: EpochPlan, resumed: ResumeInfo | None) -> dict[str, int]:
    """Let a plan go on from a checkpoint's `MixtureProgress`. Returns each source's draws."""
    if not (resumed and _is_mixture(plan)):
        return {}
    # A run that had one dataset until now starts each source at its beginning.
    new = {"block": resumed.progress.epoch, "before": {}, "drawn": {}}
    saved: dict[str, Any] = resumed.saved.take("mixture") or new
    plan.continue_from(saved["block"], saved["before"])
    return saved["drawn"]


class MixtureProgress:
    def __init__(self, plan: MixturePlan, progress: Progress, drawn: dict[str, int]) -> None:
        self._plan, self._progress, position = plan, progress, progress.position
        in_block = drawn and (position.step or position.earlier)
        self._drawn = drawn if in_block else plan.drawn_before(position.epoch)
        # Each source's loss and count since the last line of metrics.
        self._sums: dict[str, tuple[float, float]] = {}
        self._latest: dict[str, float] = {}

    @classmethod
    def of(
        cls, plan: EpochPlan, progress: Progress, drawn: dict[str, int]
    ) -> "MixtureProgress | None":
        return cls(plan, progress, drawn) if _is_mixture(plan) else None

    def note(self, step: Step, totals: Totals, with_losses: bool) -> None:
        for slot, microbatch in enumerate(step.microbatches):
            name = self._plan.sources[self._plan.source_of(microbatch)].name
            self._drawn[name] += len(microbatch.examples)
            if totals["count"][slot] and with_losses:
                loss, count = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = loss + totals["loss"][slot], count + totals["count"][slot]

    def metrics(self) -> dict[str, float]:
        """Return each source's passes, and its loss since this was last called."""
        found = {f"{name}/loss": loss / count for name, (loss, count) in self._sums.items()}
        for source in self._plan.sources:
            found[f"{source.name}/passes"] = self._drawn[source.name] / source.length
        self._sums, self._latest = {}, self._latest | found
        return found

    def show(self, step: int) -> None:
        latest, parts = self._latest, []
        for name in self._drawn:
            loss = f"loss {latest[f'{name}/loss']:.4g}, " if f"{name}/loss" in latest else ""
            parts.append(f"{name} {loss}{latest[f'{name}/passes']:.3g} passes")
        log.info(f"step {step:,}  sources: {'; '.join(parts)}")

    def state_dict(self) -> dict[str, Any]:
        block = self._progress.epoch
        return {"block": block, "before": self._plan.drawn_before(block), "drawn": {**self._drawn}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The constructor has had it."""
