"""Give each phase a whole config: the run's, with the phase's own `optim` and `schedule`."""

import copy
from dataclasses import dataclass, fields

from hvdtrain.config.checks import fill, parse, refuse
from hvdtrain.config.compose import make_way_for_schedule
from hvdtrain.config.schema import Config, PhaseConfig

# Metrics that have keys below them already.
_TAKEN = ("lr", "speed", "val")
_KEYS = [item.name for item in fields(PhaseConfig)]


@dataclass
class Phase:
    """A run without `phases` has one, whose name is empty."""

    name: str
    settings: PhaseConfig
    config: Config

    def about(self, message: str) -> str:
        return f"In phases.{self.name}: {message}" if self.name else message


def phases_of(config: Config) -> list[Phase]:
    """Return the phases of a step, in their order."""
    problems: list[str] = []
    phases = parse_phases(config, problems)
    refuse(problems)
    return phases


def main_phase(phases: list[Phase]) -> int:
    """Return the place of the one whose loss is called `loss`: the first that is in every step."""
    return next(place for place, phase in enumerate(phases) if phase.settings.every == 1)


def parse_phases(config: Config, problems: list[str]) -> list[Phase]:
    phases = []
    for name, node in config.phase_nodes().items():
        where = f"phases.{name}"
        if not str(name).replace("-", "_").isidentifier() or name in _TAKEN:
            problems.append(
                f"{where} needs another name. Start with a letter, go on with letters, digits, "
                f"_ and -, and use none of {', '.join(_TAKEN)}."
            )
        elif not isinstance(node, dict):
            problems.append(f"{where} is {node!r}, but must have keys, as in {where}.loss=METHOD.")
        elif unknown := [key for key in node if key not in _KEYS]:
            listed = ", ".join(_KEYS)
            problems.append(f"{where}.{unknown[0]} is not a key of a phase, which has {listed}.")
        else:
            given = {key: value for key, value in node.items() if value is not None}
            fill(settings := PhaseConfig(), given, f"{where}.", problems)
            phases.append(_with_config(name, settings, config, problems))
    if phases and all(phase.settings.every > 1 for phase in phases):
        problems.append(
            "Every phase has `every` above 1, so some steps would have no phase. Set every=1 in "
            "one of the phases."
        )
    return phases or [Phase("", PhaseConfig(), config)]


def _with_config(name: str, settings: PhaseConfig, config: Config, problems: list[str]) -> Phase:
    tree, found, inherited = config.to_dict(), list[str](), list[str]()
    parse(copy.deepcopy(tree), inherited)
    if settings.optim.get("_target_", config.optim._target_) != config.optim._target_:
        # One optimizer's arguments mean nothing to another, or something else.
        tree["optim"] = {k: v for k, v in tree["optim"].items() if k not in config.optim.arguments}
    make_way_for_schedule(tree, settings.schedule)
    tree["optim"] |= settings.optim
    tree["schedule"] |= settings.schedule
    phase = Phase(name, settings, parse(tree, found))
    problems += [phase.about(problem) for problem in found if problem not in inherited]
    return phase
