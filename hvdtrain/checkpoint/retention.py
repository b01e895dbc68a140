"""Which checkpoints to keep. Pure logic."""

from collections.abc import Mapping

from hvdtrain.config.schema import CheckpointConfig


def ranked(scores: Mapping[int, float | None], mode: str) -> list[int]:
    """Return the steps that have a score, best first; of equals, the earlier."""
    sign = 1 if mode == "min" else -1
    pairs = [(sign * score, step) for step, score in scores.items() if score is not None]
    return [step for _, step in sorted(pairs)]


def to_keep(scores: Mapping[int, float | None], rules: CheckpointConfig, mode: str) -> set[int]:
    """Return the steps that any rule keeps, given every checkpoint's score or None."""
    newest = sorted(scores, reverse=True)[: rules.keep_last]
    periodic = [step for step in scores if rules.keep_every and step % rules.keep_every == 0]
    return {*newest, *periodic, *ranked(scores, mode)[: rules.keep_best]}
