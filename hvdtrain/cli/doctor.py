"""`hvdtrain doctor`: examine a cluster, and give a remedy for each fault."""

import argparse
import json
import re
import subprocess
from dataclasses import asdict

from hvdtrain.cli.arguments import Parser, load_config, sources_of
from hvdtrain.cli.job import joined
from hvdtrain.config.schema import Config
from hvdtrain.errors import UsageError
from hvdtrain.launch import command
from hvdtrain.launch.doctor import allreduce
from hvdtrain.launch.doctor.checks import examine
from hvdtrain.launch.doctor.findings import SETUP, Finding
from hvdtrain.text import plural
from hvdtrain.training.utilization import idle_ranks

_SECONDS = 180


def main(argv: list[str]) -> int:
    parser = Parser("doctor", "Check a cluster's hosts and network. Exits with 2 if a check fails.")
    parser.add_config()
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(allreduce.AS_RANK, action="store_true", help=argparse.SUPPRESS)
    args = parser.read(argv)
    config = load_config(sources_of(args), args.overrides, import_targets=False)
    if args.as_rank:
        with joined(config.cluster) as job:
            allreduce.measure(job.world, config)
        return 0
    if config.cluster.scheduler != "none" and not config.cluster.hosts:
        raise UsageError(
            "Under Slurm, doctor does not know which hosts to check. Allocate some, and name them: "
            "cluster.hosts=[a:8,b:8]"
        )
    slots = command.slots_to_use(config.cluster)
    findings = list(examine(config, slots))
    if any(f.status == "failed" and f.check not in ("link", "data") for f in findings):
        findings.append(
            Finding("all", "allreduce", "warning", "not tried until the failed checks pass")
        )
    else:
        findings += _allreduce(config, slots, argv)
    ranks = sum(slots.values())
    if problem := idle_ranks(config.batch.microbatches_per_step(ranks), ranks, config.batch):
        findings.append(Finding("all", "batch", "failed", *problem))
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


def _allreduce(config: Config, slots: dict[str, int], argv: list[str]) -> list[Finding]:
    words = command.horovodrun(config.cluster, slots, ["doctor", allreduce.AS_RANK, *argv])
    with subprocess.Popen(
        words,
        env=command.environment(config.cluster),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as job:
        try:
            output = job.communicate(timeout=_SECONDS)[0]
        except subprocess.TimeoutExpired:
            job.terminate()
            output = f"Error: no result in {_SECONDS} s"
    if timing := allreduce.read(output):
        return [
            Finding("all", "allreduce", "ok", timing.describe(), value=timing.seconds),
            *(Finding("all", "NCCL", "ok", line) for line in timing.links),
            *(Finding("all", "NCCL", "warning", line) for line in timing.warnings),
        ]
    errors = re.findall(r"Error: (.*)", output) or output.strip().splitlines()[-1:]
    remedy = f"Set cluster.interface to the hosts' common network, or: {SETUP}"
    return [Finding("all", "allreduce", "failed", " ".join(errors[:1]), remedy)]
