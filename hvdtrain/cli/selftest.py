"""`hvdtrain selftest`: the acceptance test for a new machine or cluster."""

import os
import signal
import sys
from dataclasses import asdict

from hvdtrain.cli.arguments import Parser, load_config, sources_of
from hvdtrain.distributed import network
from hvdtrain.distributed.launcher import detect
from hvdtrain.errors import UsageError
from hvdtrain.files import to_json
from hvdtrain.launch import command, host_checks, ssh_guard
from hvdtrain.selftest import report
from hvdtrain.selftest.checks import Checks
from hvdtrain.selftest.jobs import JobRunner
from hvdtrain.text import suggestion


def main(argv: list[str]) -> int:
    parser = Parser(
        "selftest",
        "Run short real jobs on this host's GPUs, or on cluster=NAME. They test learning, equal\n"
        "results on any number of ranks, failures, resuming and speed. It downloads nothing.\n"
        "Exits with 1 if a check fails.",
    )
    parser.add_config()
    parser.add_argument("--only", metavar="CHECK,...", help="run only these checks")
    parser.add_argument("--json", action="store_true", help="print JSON, and progress on stderr")
    args = parser.read(argv)
    if detect().size > 1:
        raise UsageError("hvdtrain selftest starts the ranks itself. Run it without a launcher.")
    if other := [word for word in args.overrides if not word.lstrip("+~").startswith("cluster")]:
        raise UsageError(f"The selftest takes only the cluster's settings. Leave out {other[0]}.")
    runner = JobRunner(load_config(sources_of(args), args.overrides, import_targets=False).cluster)
    checks = Checks(runner)
    chosen = checks.by_name()
    if args.only is not None:
        names = [name.strip() for name in args.only.split(",")]
        if unknown := [name for name in names if name not in chosen]:
            hint = suggestion(unknown[0], chosen)
            raise UsageError(
                f"There is no check {unknown[0]!r}.{hint} They are {', '.join(chosen)}."
            )
        chosen = {name: check for name, check in chosen.items() if name in names}
    _check_start(runner)

    screen, software = sys.stderr if args.json else sys.stdout, report.software()
    print(f"hvdtrain selftest: {report.listed(software)}", file=screen, flush=True)
    outcomes: list[report.CheckResult] = []
    for number in (signal.SIGTERM, signal.SIGHUP):  # these too must end the job and clear up
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        for name, (promise, check) in chosen.items():
            if not outcomes or outcomes[-1].promise != promise:
                print(f"\n{report.heading(promise)}", file=screen, flush=True)
            outcomes.append(report.attempt(name, promise, check))
            print(outcomes[-1].line(), file=screen, flush=True)
    except KeyboardInterrupt:
        print(f"\nInterrupted after {len(outcomes)} of {len(chosen)} checks.", file=screen)
    finally:
        runner.remove()
    hardware = report.hardware(checks.first)
    ok = len(outcomes) == len(chosen) and all(each.status != "failed" for each in outcomes)
    print(f"\n{report.ending(outcomes, hardware)}", file=screen)
    if args.json:
        facts = {"software": software, "hardware": hardware, "checks": list(map(asdict, outcomes))}
        print(to_json({"ok": ok, **facts}, indent=2), end="")
    return 0 if ok else 1


def _check_start(runner: JobRunner) -> None:
    """Say once what would make every job fail."""
    command.program("horovodrun")
    ssh_guard.install(runner.cluster.hang_timeout)
    host_checks.require(runner.slots, runner.cluster.ssh_port)
    if network.is_local(next(iter(runner.slots), "localhost")) and not os.access(".", os.W_OK):
        raise UsageError(f"The selftest cannot write in {os.getcwd()}. Start it in another folder.")
