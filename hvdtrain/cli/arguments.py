"""Hydra's command line, for every command that takes a config."""

import argparse
from typing import Any, NoReturn

from hvdtrain.cli.foreign_flags import equivalent
from hvdtrain.config.checks import UNKNOWN_KEY, parse, refuse
from hvdtrain.config.compose import compose
from hvdtrain.config.phases import parse_phases
from hvdtrain.config.schema import Config
from hvdtrain.config.sources import Sources
from hvdtrain.errors import UsageError
from hvdtrain.text import suggestion


class Parser(argparse.ArgumentParser):
    """Raises its errors, so that one rank can show them for all."""

    def __init__(self, command: str, description: str, add_help: bool = True) -> None:
        super().__init__(
            prog=f"hvdtrain {command}".strip(),
            description=description,
            add_help=add_help,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def add_overrides(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="config overrides")

    def add_config(self) -> None:
        self.add_overrides()
        self.add_argument(
            "--config-dir",
            "-cd",
            action="append",
            default=[],
            metavar="DIR",
            help="a folder with your own model/, data/, cluster/ or experiment/ files",
        )
        self.add_argument(
            "--config-path",
            "-cp",
            metavar="DIR",
            help="a folder with a whole config to use, such as a run folder",
        )
        self.add_argument(
            "--config-name",
            "-cn",
            metavar="NAME",
            help="the config file's name, without .yaml (default: config)",
        )

    def read(self, argv: list[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_intermixed_args(argv)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            refuse([self._unknown_flag(flag) for flag in flags])
        if unknown:
            self.error(f"Unexpected arguments: {' '.join(unknown)}")
        return args

    def _unknown_flag(self, flag: str) -> str:
        if advice := equivalent(flag):
            return f"{flag} is another trainer's flag. {advice.replace('`', '')}"
        hint = suggestion(flag, self._option_string_actions)
        return f"{flag} is not an option.{hint or ' Settings are written KEY=VALUE; see --help.'}"


def sources_of(args: argparse.Namespace) -> Sources:
    return Sources(args.config_dir, args.config_path, args.config_name)


def load_config(
    sources: Sources,
    overrides: list[str],
    import_targets: bool = True,
    given: dict[str, Any] | None = None,
) -> Config:
    """Return the checked config, or raise one error with all its problems."""
    problems: list[str] = []
    config = parse(compose(sources, overrides, problems, given), problems)
    phases = parse_phases(config, problems)
    if import_targets:
        from hvdtrain.config.targets import drop_inherited_arguments, target_problems

        drop_inherited_arguments(config.optim, overrides)
        problems += (inherited := target_problems(config))
        for phase in (each for each in phases if each.name):
            found = target_problems(phase.config, ("optim", "schedule"))
            problems += [phase.about(problem) for problem in found if problem not in inherited]
    refuse(list(map(_with_equivalent, problems)))
    return config


def _with_equivalent(problem: str) -> str:
    """Another trainer's flag may be written as a key too: trainer.fast_dev_run=true."""
    key, is_unknown, _ = problem.partition(UNKNOWN_KEY)
    name = key.rpartition(".")[2]
    # A single word, such as mode, is more likely a key of ours in the wrong section.
    if is_unknown and "_" in name and (advice := equivalent(f"--{name}")):
        return f"{key} is another trainer's setting. {advice.replace('`', '')}"
    return problem
