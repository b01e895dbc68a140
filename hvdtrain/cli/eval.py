"""`hvdtrain eval RUN`: score a checkpoint, on one rank or many."""

import logging

from hvdtrain.cli.arguments import Parser
from hvdtrain.cli.assembly import open_val
from hvdtrain.cli.job import joined
from hvdtrain.cli.trained import add_model_arguments, load_trained
from hvdtrain.config.schema import Cluster
from hvdtrain.errors import UsageError
from hvdtrain.files import to_json
from hvdtrain.monitor.console import format_scores
from hvdtrain.training.evaluation import Evaluator

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = Parser("eval", "Score a trained model. The scores are printed as JSON.")
    add_model_arguments(parser)
    parser.add_config()
    args = parser.read(argv)
    with joined(Cluster(), quiet_stdout=True) as job:
        trained = load_trained(job.world, args, needs_val=True)
        with job.world.together():
            if not trained.config.val_nodes():
                raise UsageError("There is no data.val to score. Name one: data.val._target_=...")
        sources = open_val(job.world, trained.config, trained.metadata)
        with job.world.together():
            evaluator = Evaluator(sources, job.world, trained.loading, trained.config)
        scores = evaluator.run(trained.task)
        log.info(f"val: {format_scores(scores)}")
        if job.console:
            print(to_json(scores), end="", flush=True)
    return 0
