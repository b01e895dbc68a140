"""Report skipped steps and unreadable examples, and end the run when there are too many."""

import logging

from hvdtrain.config.schema import Config
from hvdtrain.data.plan import Step
from hvdtrain.data.source import Source
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.text import plural, some
from hvdtrain.training.outcome import Outcome
from hvdtrain.training.parallel.fixed_point import largest_term
from hvdtrain.training.progress import Progress

log = logging.getLogger(__name__)


def report_skipped(
    outcome: Outcome,
    step: Step,
    owners: list[int],
    progress: Progress,
    source: Source,
    world: World,
    config: Config,
) -> None:
    for index, reason in sorted(outcome.unreadable.items()):
        if (name := source.name(index)) not in progress.unreadable:
            progress.unreadable[name] = reason
            log.warning(f"Example {name} is unreadable, and is skipped ({reason}).")
    if outcome.unreadable and len(progress.unreadable) > config.loader.max_unreadable:
        raise SharedError(
            f"{source.where} has {plural(len(progress.unreadable), 'unreadable example')}, more "
            f"than loader.max_unreadable={config.loader.max_unreadable}: "
            f"{some(progress.unreadable)}. Mend or remove them, or allow more.",
            exit_status=2,
        )
    if not outcome.skipped:
        progress.bad_in_a_row = 0
        return
    progress.skipped += 1
    if outcome.skipped == "empty":
        log.warning(f"Step {progress.step} is skipped: its count is zero.")
    elif outcome.skipped != "overflow":
        progress.bad_in_a_row += 1
        log.warning(_bad_step(outcome, step, owners, progress.step, source, world, config))
        if progress.bad_in_a_row >= config.train.max_bad_steps:
            raise SharedError(
                f"{plural(progress.bad_in_a_row, 'step')} in a row had a "
                f"{_fault(outcome, config)}, up to step {progress.step} (train.max_bad_steps). "
                "Check the examples named above, lower optim.lr, or set optim.clip_norm."
            )


def _fault(outcome: Outcome, config: Config) -> str:
    if outcome.skipped == "norm":
        return f"gradient norm over optim.skip_norm={config.optim.skip_norm:g}"
    return f"non-finite {outcome.skipped}"


def _bad_step(
    outcome: Outcome,
    step: Step,
    owners: list[int],
    number: int,
    source: Source,
    world: World,
    config: Config,
) -> str:
    fault = _fault(outcome, config)
    if config.train.exact and outcome.skipped not in ("loss", "norm"):
        fault += f", or a value over {largest_term(len(owners)):.1e}, the limit of train.exact"
    places = [
        f"{world.name(owners[slot])}, examples {source.names(step.microbatches[slot].examples)}"
        for slot in outcome.bad_microbatches[:3]
    ]
    if not places:
        examples = [index for microbatch in step.microbatches for index in microbatch.examples]
        places = [f"the sum over examples {source.names(examples)}"]
    rest = (
        f"; and {len(outcome.bad_microbatches) - 3} more"
        if len(outcome.bad_microbatches) > 3
        else ""
    )
    return f"Step {number} is skipped for a {fault}: {'; '.join(places)}{rest}."
