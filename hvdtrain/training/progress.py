"""How far a run has come. It is the same on every rank, and is saved with each checkpoint."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from hvdtrain.checkpoint.retention import ranked
from hvdtrain.config.checks import metric_mode
from hvdtrain.config.schema import Config
from hvdtrain.data.plan import Position, Step


@dataclass
class Progress:
    """`scores` holds the metric of each evaluation by step, or None where it was not finite."""

    position: Position
    step: int = 0
    examples: int = 0
    microbatches: int = 0
    skipped: int = 0
    bad_in_a_row: int = 0
    stopped_by: str | None = None
    val: dict[str, Any] = field(default_factory=dict)
    scores: dict[int, float | None] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)

    def advance(self, step: Step) -> None:
        self.position = step.after
        self.step += 1
        self.examples += step.examples
        self.microbatches += len(step.microbatches)

    def note_score(self, val: dict[str, Any], score: float) -> None:
        self.val, self.scores[self.step] = val, score if math.isfinite(score) else None

    def ranking(self, config: Config) -> list[int]:
        """Return the evaluated steps, best first."""
        return ranked(self.scores, metric_mode(config) or "min")

    def why_finished(self, config: Config) -> str | None:
        train, rules = config.train, config.eval
        if train.max_steps and self.step >= train.max_steps:
            return f"train.max_steps={train.max_steps}"
        if not train.max_steps and self.position.epoch >= train.epochs:
            return f"train.epochs={train.epochs}"
        if self.stopped_by:
            return self.stopped_by
        if rules.target is None and rules.patience is None:
            return None
        best = next(iter(self.ranking(config)), 0)
        sign = 1 if metric_mode(config) == "max" else -1
        score = self.scores.get(best)
        if rules.target is not None and score is not None and sign * (score - rules.target) >= 0:
            return f"eval.target={rules.target:g}"
        if rules.patience and sum(step > best for step in self.scores) >= rules.patience:
            return f"eval.patience={rules.patience}"
        return None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        return cls(**{**state, "position": Position(**state["position"])})
