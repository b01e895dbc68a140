"""`eval`: when to evaluate, and which score counts."""

from collections.abc import Iterator
from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key

_LOWER_IS_BETTER = (
    *("loss", "wer", "cer", "error", "errors", "err"),
    *("perplexity", "ppl", "mse", "mae", "rmse"),
)
_HIGHER_IS_BETTER = ("acc", "accuracy", "top1", "top5", "bleu", "f1", "auc", "precision", "recall")
_DIRECTIONS = dict.fromkeys(_LOWER_IS_BETTER, "min") | dict.fromkeys(_HIGHER_IS_BETTER, "max")
_MAY_REVERSE = {"neg", "negative", "minus", "inv", "inverse", "drop", "gap", "gain", "reduction"}


@dataclass
class EvalConfig(Section):
    every_steps: int | None = key(
        None, "Evaluate every this many steps. Default: after each epoch", ge=1
    )
    max_examples: int | None = key(
        None, "Evaluate on a fixed subset of this many examples of each validation set", ge=1
    )
    metric: str = key(
        "loss", "The validation score that decides the best checkpoint, early stopping and plateaus"
    )
    mode: str | None = key(
        None,
        "Whether a lower or a higher `eval.metric` is better. Default: inferred from its name",
        choices=("min", "max"),
    )
    patience: int | None = key(
        None, "Stop early after this many evaluations without a new best `eval.metric`", ge=1
    )
    target: float | None = key(None, "Stop early when `eval.metric` reaches this value")
    joint_examples: int = key(
        1024, "Most examples that a task's `joint_loss` gets at once in an evaluation", ge=2
    )
    rehearse: bool = key(
        True, "Try a short evaluation before the first step, so that an error in it shows at once"
    )

    @property
    def direction(self) -> str | None:
        """`mode`, or else the "min" or "max" that the metric's name implies."""
        implied = (_DIRECTIONS[word] for word in reversed(self._words()) if word in _DIRECTIONS)
        return self.mode or next(implied, None)

    def doubts(self) -> Iterator[str]:
        if not self.mode and _MAY_REVERSE.intersection(self._words()):
            yield (
                f"eval.metric={self.metric} is taken to be best at its {self.direction}imum, but "
                "its name may mean the opposite. Set eval.mode=max or eval.mode=min."
            )

    def _words(self) -> list[str]:
        return self.metric.lower().replace("/", "_").split("_")

    def conflicts(self) -> Iterator[str]:
        if self.direction is None:
            yield (
                f"The name of eval.metric={self.metric} does not tell whether higher or lower is "
                "better. Set eval.mode=max or eval.mode=min."
            )
