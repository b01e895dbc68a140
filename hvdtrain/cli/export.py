"""`hvdtrain export RUN DIR`: write a trained model as a folder that stands alone."""

from pathlib import Path

import torch

from hvdtrain.checkpoint.export import write_export
from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.cli.arguments import Parser
from hvdtrain.cli.trained import add_model_arguments, read_chosen
from hvdtrain.config.checks import to_config
from hvdtrain.distributed.launcher import detect
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.monitor.console import Console, showing
from hvdtrain.training.building.blueprint import Blueprint
from hvdtrain.training.frozen_base import FrozenBase
from hvdtrain.training.layout import Layout
from hvdtrain.training.model import load_weights


def main(argv: list[str]) -> int:
    parser = Parser("export", "Write a trained model's weights, config and labels or tokenizer.")
    add_model_arguments(parser)
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--merge", action="store_true", help="merge a LoRA adapter into its base model"
    )
    args = parser.read(argv)
    if detect().rank:
        return 0
    with showing(Console(bar=False)):
        trained = read_chosen(args)
        config = to_config(trained.config)
        cpu, is_large = (
            torch.device("cpu"),
            config.train.shard == "weights" and bool(trained.weights),
        )
        blueprint = Blueprint.of(config, trained.metadata, cpu, lazy=is_large)
        task = blueprint.backed_by(trained.weights) if is_large else blueprint.whole(cpu)
        has_adapter = config.model.get("lora") not in (None, False)
        if args.merge and not (has_adapter and hasattr(task, "merge_adapter")):
            raise UsageError(f"{args.run} has no adapter (model.lora). Leave out --merge.")
        if trained.base:
            FrozenBase(task, Layout(World())).verify(trained.base)
        if trained.weights:
            saved = SharedSnapshot(World(), trained.pack())
            load_weights(task, saved, Layout(World()), cpu, trained.base)
        if args.merge:
            task.merge_adapter()  # type: ignore[operator]
        write_export(Path(args.folder).expanduser(), trained, task.eval().export)
    print(f"Exported to {args.folder}")
    return 0
