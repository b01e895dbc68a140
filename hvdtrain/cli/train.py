"""`python -m hvdtrain [OVERRIDES]`: train."""

import argparse

from hvdtrain.cli import COMMANDS
from hvdtrain.cli.arguments import Parser, load_config, sources_of
from hvdtrain.cli.job import as_a_rank, import_for_optimizers, import_torch, joined
from hvdtrain.config.overrides import expand_sweep
from hvdtrain.config.reference import key_lines
from hvdtrain.config.schema import ClusterConfig, Config
from hvdtrain.config.trees import to_yaml
from hvdtrain.distributed import signals, tuning
from hvdtrain.distributed.launcher import detect
from hvdtrain.errors import InstallError


@as_a_rank()
def main(argv: list[str]) -> int:
    signals.catch_early()
    parser = _parser()
    jobs: list[tuple[list[str], Config]] = []
    problem = None
    try:
        args = parser.read(argv)
        if args.help or args.cfg:
            text = _help(parser, args) if args.help else _config_text(args)
            print(text if detect().rank == 0 else "", end="")
            return 0
        import_torch()
        sweep = expand_sweep(args.overrides) if args.multirun else [args.overrides]
        jobs = [(overrides, load_config(sources_of(args), overrides)) for overrides in sweep]
    except InstallError:
        raise  # a second import of a half-loaded torch would hide the cause
    except Exception as error:
        problem = error  # kept until the ranks can compare theirs, and show it once

    if any(config.profile.timeline for _, config in jobs):
        tuning.allow_timeline()
    if any(config.train.exact for _, config in jobs):
        tuning.allow_exact_products()
    with joined(jobs[0][1].cluster if jobs else ClusterConfig()) as job:
        with job.world.fail_together():
            if problem:
                raise problem
        from hvdtrain.checkpoint.run_folder import new_run_dir
        from hvdtrain.cli.assembly import train
        from hvdtrain.cli.sweep import run_sweep

        import_for_optimizers()
        default = new_run_dir()
        # Rank 0's names count: another's clock or ${now:...} may differ.
        default, folders = job.world.broadcast_object(
            (default, [c.run.dir or default for _, c in jobs])
        )
        for folder, (_, config) in zip(folders, jobs, strict=True):
            config.run.dir = folder
        if args.multirun:
            flags = [word for word in argv if word not in (*args.overrides, "--multirun", "-m")]
            return run_sweep(job, flags, jobs, default)
        job.arguments = argv
        train(job, jobs[0][1])
    return 0


def _parser() -> Parser:
    description = (
        "Train a model, on one rank or under horovodrun:\n\n"
        "  horovodrun -np 2 python -m hvdtrain experiment=cifar10 data.root=DIR"
    )
    parser = Parser("", description, add_help=False)
    parser.add_config()
    parser.add_argument("--help", "-h", action="store_true", help="show this text")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the config and exit")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--multirun",
        "-m",
        action="store_true",
        help="sweep: train one run for each value in KEY=A,B, one after another",
    )
    return parser


def _help(parser: Parser, args: argparse.Namespace) -> str:
    groups = sources_of(args).groups()
    lines = [
        parser.format_help(),
        "commands (hvdtrain COMMAND --help):",
        *(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items()),
        "\nconfig groups:",
        *(f"  {group}={'|'.join(options)}" for group, options in groups.items()),
        "\nkeys (--cfg job shows their values):",
        *key_lines(),
    ]
    return "\n".join(lines) + "\n"


def _config_text(args: argparse.Namespace) -> str:
    return to_yaml(load_config(sources_of(args), args.overrides, import_targets=False).to_dict())
