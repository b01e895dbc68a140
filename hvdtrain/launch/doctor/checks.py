"""The order of the doctor's checks. A host that fails one is left out of those that need it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from hvdtrain.config.paths import paths_in
from hvdtrain.config.schema import Config
from hvdtrain.distributed import network
from hvdtrain.distributed.placement import JobPlacement
from hvdtrain.launch import host_checks, remote
from hvdtrain.launch.doctor import findings
from hvdtrain.launch.doctor.connection import Connection, NoAnswerError
from hvdtrain.launch.doctor.findings import SETUP, Finding


def examine(config: Config, slots: dict[str, int]) -> Iterator[Finding]:
    cluster = config.cluster
    problems = host_checks.find_problems(slots, cluster.ssh_port)
    for host in slots:
        yield from _of_access(host, problems.get(host))
    with contextlib.ExitStack() as stack:
        connections = {
            host: stack.enter_context(contextlib.closing(Connection(host, cluster.ssh_port)))
            for host in slots
            if host not in problems
        }
        # This imports the datasets' modules, whose prints would spoil the output of --json.
        with contextlib.redirect_stdout(sys.stderr):
            paths = paths_in({name: config.data.get(name) for name in ("train", "val")})
        question = ("facts", list(slots), paths, cluster.variables())
        facts = remote.on_each(connections, lambda host: _ask(connections[host], *question))
        for host, answer in list(facts.items()):
            if isinstance(answer, NoAnswerError):
                del facts[host]
                yield Finding(host, "hvdtrain", "failed", f"does not start: {answer}", SETUP)
        if not facts:
            return
        yield from findings.of_hosts(facts, slots, config)
        found, placement = findings.of_gpus(facts, slots, config)
        yield from found
        yield from _links(connections, facts, cluster.interface)
        if placement:
            yield from _compute(connections, placement)


def _of_access(host: str, problem: host_checks.HostProblem | None) -> Iterator[Finding]:
    if address := network.address_of(host):
        yield Finding(host, "address", "ok", address)
    else:
        status = "failed" if problem and problem.kind == "ssh" else "warning"
        yield Finding(host, "address", status, "does not resolve", "Add it to /etc/hosts or DNS.")
    for check, detail in (
        ("ssh", "answers"),
        ("python", sys.executable),
        ("directory", "is there"),
    ):
        if problem and problem.kind == check:
            yield Finding(host, check, "failed", problem.cause, problem.remedy)
            return
        yield Finding(
            host, check, "ok", "this host" if check == "ssh" and network.is_local(host) else detail
        )


def _ask(connection: Connection, *question: Any) -> Any:
    try:
        return connection.ask(*question)
    except NoAnswerError as error:
        return error


def _links(
    connections: dict[str, Connection], facts: dict[str, Any], interface: str | None
) -> Iterator[Finding]:
    """Measure the ring's links one at a time, so that none competes with another."""
    hosts, speeds = list(facts), {}
    for source, target in zip(hosts, hosts[1:] + hosts[:1], strict=True) if hosts[1:] else ():
        address = facts[target]["interfaces"].get(interface, target)
        try:
            speeds[source, target] = connections[source].ask(
                "send", address, connections[target].ask("listen")
            )
        except NoAnswerError as error:
            remedy = "Let the hosts open TCP connections to each other on any port."
            yield Finding(source, "link", "failed", f"{source} -> {target}: {error}", remedy)
    yield from findings.of_links(speeds)


def _compute(connections: dict[str, Connection], placement: JobPlacement) -> Iterator[Finding]:
    rates = {}
    for host, device in dict.fromkeys((each.host, each.device) for each in placement.ranks):
        try:
            rates[host, device] = connections[host].ask("compute", device)
        except NoAnswerError as error:
            remedy = "Run hvdtrain setup there, which says if this torch cannot drive the GPU."
            yield Finding(host, "compute", "failed", f"{device}: {error}", remedy)
    yield from findings.of_compute(rates)
