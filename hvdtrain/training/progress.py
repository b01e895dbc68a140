"""How far a run has come. It is the same on every rank, and is saved with each checkpoint."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from hvdtrain.data.plan import Position, Step


@dataclass
class Progress:
    position: Position
    # What has been done, skipped steps included.
    step: int = 0
    examples: int = 0
    microbatches: int = 0
    skipped: int = 0
    bad_in_a_row: int = 0
    # Whether any step has had a gradient to follow, and how many since then have had none.
    has_learnt: bool = False
    idle_in_a_row: int = 0
    # The same three for each of `phases`, which may not run in every step.
    phases: dict[str, dict[str, int]] = field(default_factory=dict)
    # The first finite loss, and the last step whose weights have since given one of its order.
    first_loss: float | None = None
    good_until: int = 0
    # A microbatch of the last step that was not skipped, to test later weights on.
    sample: list[int] = field(default_factory=list)
    sample_epoch: int = 0
    sample_loss: float = 0.0
    # This step's evaluation has not ended yet.
    evaluation_due: bool = False
    # The hook that has finished the run.
    stopped_by: str | None = None
    # The latest evaluation's scores, and eval.metric by step: None where it was not finite.
    val: dict[str, Any] = field(default_factory=dict)
    scores: dict[int, float | None] = field(default_factory=dict)
    # Why each example that could not be read could not, by name.
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def epoch(self) -> int:
        return self.position.epoch

    def advance(self, step: Step) -> None:
        self.position = step.after
        self.step += 1
        self.examples += step.examples
        self.microbatches += len(step.microbatches)

    def note_score(self, val: dict[str, Any], score: float) -> None:
        self.val, self.scores[self.step] = val, score if math.isfinite(score) else None
        self.evaluation_due = False

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # What the first release did not save.
        good_until = max(0, state["step"] - state["bad_in_a_row"] - 1)
        state = {"has_learnt": state["step"] > state["skipped"], "good_until": good_until, **state}
        vars(self).update(state, position=Position(**state["position"]))
