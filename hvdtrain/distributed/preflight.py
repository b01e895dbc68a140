"""Checks that the ranks are the job that the user meant, and are alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hvdtrain.config.paths import is_declared_path, is_path
from hvdtrain.config.schema import ClusterConfig, Config, flatten
from hvdtrain.distributed import network, software
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.text import plural

_SAME_SOFTWARE = (
    "Every host needs the same environment and code: run hvdtrain setup cluster=..., and copy "
    "your own modules."
)


def differences(facts: Sequence[Mapping[str, Any]]) -> dict[str, tuple[Any, Any, list[int]]]:
    """Return, for each key that all have but not alike: an odd value, the usual, and who is odd."""
    found = {}
    for key in facts[0]:
        if all(key in each for each in facts):
            values = [each[key] for each in facts]
            usual = max(values, key=values.count)
            if odd := [number for number, value in enumerate(values) if value != usual]:
                found[key] = (values[odd[0]], usual, odd)
    return found


def require_same(world: World, facts: Mapping[str, Any], remedy: str) -> None:
    lines = [
        f"On {world.name(*ranks)}, {key} is {odd}, and on the others {usual}."
        for key, (odd, usual, ranks) in differences(world.allgather(dict(facts))).items()
    ]
    if lines:
        raise SharedError("\n".join([*lines[:8], remedy]), exit_status=2)


def check_software(world: World) -> None:
    if world.size > 1:
        require_same(world, {**software.imported(), **software.installation()}, _SAME_SOFTWARE)


def check_config(world: World, config: Config) -> None:
    # Data may lie in different places; its fingerprint is compared later.
    tree = config.to_dict()
    settings = {
        key: repr(value)
        for key, value in flatten(tree).items()
        if not (key.startswith("data.") and is_path(tree, key, value))
        and not (key.startswith("hooks.") and is_declared_path(tree, key))
    }
    every_key = {key: "unset" for keys in world.allgather(list(settings)) for key in keys}
    require_same(world, {**every_key, **settings}, "Copy the same config files to every host.")


def check_data(world: World, fingerprints: dict[str, str]) -> None:
    require_same(world, fingerprints, "Copy the same data to every host.")


def check_plan(world: World, digest: str) -> None:
    require_same(world, {"the order of the examples": digest}, _SAME_SOFTWARE)


def own_name(cluster: ClusterConfig, hostname: str) -> str:
    """Return what the config calls this host: its name, an alias or an address."""
    return next((name for name in cluster.slots() if network.is_local(name)), hostname)


def check_launch(world: World, cluster: ClusterConfig, arguments: str) -> None:
    """Compare a named cluster with what really started."""
    if not (slots := cluster.slots()):
        return
    started = Counter(world.allgather(own_name(cluster, world.hosts[world.rank])))
    # A name that only ssh knows cannot be traced to its host; the counts must still agree.
    untraced = world.broadcast_object([name for name in slots if not network.address_of(name)])
    if problem := launch_problem(slots, started, untraced):
        hosts = ",".join(f"{name}:{count}" for name, count in slots.items())
        command = f"horovodrun -np {sum(slots.values())} -H {hosts} python -m hvdtrain {arguments}"
        raise SharedError(f"{problem}\nStart it with: {command.rstrip()}", exit_status=2)


def launch_problem(
    slots: dict[str, int], started: Mapping[str, int], untraced: Sequence[str] = ()
) -> str | None:
    absent = {name: count for name, count in slots.items() if started.get(name) != count}
    strangers = sorted(count for name, count in started.items() if name not in slots)
    if set(absent) <= set(untraced) - set(started) and sorted(absent.values()) == strangers:
        return None
    where = ", ".join(f"{count} on {name}" for name, count in started.items())
    lacking = ", ".join(f"{name} has {started.get(name, 0)} of {n}" for name, n in absent.items())
    return (
        f"cluster.hosts lists {plural(sum(slots.values()), 'slot')}, but "
        f"{plural(sum(started.values()), 'process')} started ({where})"
        f"{f': {lacking}' if lacking else ''}."
    )
