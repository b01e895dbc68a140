"""`hvdtrain eval RUN`: score a trained model, on one rank or many."""

import logging

from hvdtrain.cli.arguments import Parser
from hvdtrain.cli.trained import add_model_arguments, in_use
from hvdtrain.files import to_json
from hvdtrain.monitor.console import format_scores
from hvdtrain.training.evaluation import Evaluator

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = Parser("eval", "Score a trained model on data.val. The scores are printed as JSON.")
    add_model_arguments(parser)
    parser.add_config()
    with in_use(parser.read(argv)) as model:
        world, sources = model.job.world, model.open_val()
        with world.together():
            evaluator = Evaluator(sources, world, model.loading, model.config)
        scores = evaluator.run(model.task)
        log.info(f"val: {format_scores(scores)}")
        if model.job.console:
            print(to_json(scores), end="", flush=True)
    return 0
