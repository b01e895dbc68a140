"""`hvdtrain eval RUN`: score a trained model, on one rank or many."""

import logging
from pathlib import Path

from hvdtrain.cli.arguments import Parser
from hvdtrain.cli.trained import add_model_arguments, loaded_model
from hvdtrain.errors import UsageError
from hvdtrain.files import to_json, write_texts
from hvdtrain.monitor.console import format_scores

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = Parser("eval", "Score a trained model on data.val. The scores are printed as JSON.")
    add_model_arguments(parser)
    parser.add_config()
    parser.add_argument(
        "--output", "-o", metavar="DIR", help="a folder for the files from Task.reports, if any"
    )
    args = parser.read(argv)
    with loaded_model(args, with_val=True) as model:
        world = model.job.world
        scores, reports = model.evaluator(model.val).run(model.task)
        log.info(f"val: {format_scores(scores)}")
        if model.job.console:
            print(to_json(scores), end="", flush=True)
        if args.output:
            with world.fail_together():
                _write(Path(args.output), reports)
        elif reports:
            log.info(f"Add --output DIR to get {', '.join(reports)}.")
    return 0


def _write(folder: Path, reports: dict[str, str]) -> None:
    try:
        write_texts(folder, reports)
    except OSError as error:
        raise UsageError(
            f"{folder} cannot be written: {error.strerror}. Change --output."
        ) from error
