"""`hvdtrain doctor`: examine a cluster, and give a remedy for each fault."""

import argparse
import json
import re
import subprocess
import time
from dataclasses import asdict

from hvdtrain.cli.arguments import Parser, load_config, sources_of
from hvdtrain.cli.job import joined
from hvdtrain.cluster.doctor.findings import SETUP, Finding
from hvdtrain.cluster.doctor.rounds import examine
from hvdtrain.cluster.launch import command
from hvdtrain.config.schema import Config
from hvdtrain.errors import UsageError
from hvdtrain.text import plural

_AS_RANK = "--as-rank"
_BYTES = 24_000_000
_SECONDS = 180


def main(argv: list[str]) -> int:
    parser = Parser("doctor", "Check each host and link of a cluster. Exits with 2 on a failure.")
    parser.add_config()
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(_AS_RANK, action="store_true", help=argparse.SUPPRESS)
    args = parser.read(argv)
    config = load_config(sources_of(args), args.overrides, import_targets=False)
    if args.as_rank:
        return _time_allreduce(config)
    if config.cluster.scheduler != "none" and not config.cluster.hosts:
        raise UsageError("Slurm picks the hosts. Name some that you hold: cluster.hosts=[a:8,b:8]")
    slots = command.slots_to_use(config.cluster)
    findings = list(examine(config, slots))
    if any(f.status == "failed" and f.check not in ("link", "data") for f in findings):
        findings.append(
            Finding("all", "allreduce", "warning", "not tried until the rest is mended")
        )
    else:
        findings.append(_allreduce(config, slots, argv))
    failed = sum(finding.status == "failed" for finding in findings)
    if args.json:
        print(json.dumps({"ok": not failed, "findings": list(map(asdict, findings))}, indent=2))
    else:
        print(_table(findings, [*slots, "all"]))
        print(f"\n{plural(failed, 'check')} failed." if failed else "\nThe cluster is ready.")
    return 2 if failed else 0


def _table(findings: list[Finding], hosts: list[str]) -> str:
    width, lines = max(map(len, hosts)), []
    for finding in sorted(findings, key=lambda finding: hosts.index(finding.host)):
        status = finding.status if finding.status == "ok" else finding.status.upper()
        start = f"{finding.host:{width}}  {finding.check:13}  {status:7}  "
        lines.append(start + finding.detail)
        if finding.remedy:
            lines.append(" " * len(start) + finding.remedy)
    return "\n".join(lines)


def _allreduce(config: Config, slots: dict[str, int], argv: list[str]) -> Finding:
    words = command.horovodrun(config.cluster, slots, ["doctor", _AS_RANK, *argv])
    with subprocess.Popen(
        words,
        env=command.environment(config.cluster),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output = job.communicate(timeout=_SECONDS)[0]
        except subprocess.TimeoutExpired:
            job.terminate()
            output = f"Error: no result in {_SECONDS} s"
    if found := re.search(r"allreduce took (\S+) on (\S+)", output):
        seconds, ranks = float(found[1]), plural(sum(slots.values()), "rank")
        detail = f"{_BYTES / 1e6:g} MB on {ranks} ({found[2]}) in {seconds * 1000:,.0f} ms"
        return Finding("all", "allreduce", "ok", detail, value=seconds)
    errors = re.findall(r"Error: (.*)", output) or output.strip().splitlines()[-1:]
    remedy = f"Set cluster.interface to the hosts' common network, or: {SETUP}"
    return Finding("all", "allreduce", "failed", " ".join(errors[:1]), remedy)


def _time_allreduce(config: Config) -> int:
    with joined(config.cluster) as job:
        import torch

        from hvdtrain.cluster.device import take_seats

        world = job.world
        device = take_seats(world, config).seats[world.rank].device
        values, times = torch.ones(_BYTES // 4, device=device), []
        for _ in range(3):
            world.gather(None)
            started = time.perf_counter()
            world.wait(world.start_sum(values, "doctor"))
            values[0].item()
            times.append(time.perf_counter() - started)
        with world.together():
            if not (values == world.size**3).all():
                raise UsageError(
                    "The allreduce gave a wrong sum. Test this host's memory and GPUs."
                )
        if job.console:
            print(f"allreduce took {min(times)} on {values.device.type}", flush=True)
    return 0
