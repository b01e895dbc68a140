"""`hvdtrain launch`: start a job on the config's cluster, and restart it when it fails."""

import argparse
import functools
import math
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint.run_folder import Interruption, RunFolder, new_run_dir
from hvdtrain.cli.arguments import Parser, load_config, sources_of
from hvdtrain.config.schema import Config
from hvdtrain.distributed.launcher import detect
from hvdtrain.errors import ENDED_WELL, UsageError
from hvdtrain.launch import command, host_checks, slurm, ssh_guard
from hvdtrain.launch.attempt import say
from hvdtrain.launch.restart import Supervisor
from hvdtrain.monitor.run_status import run_status

_OWN_FLAGS = ("--dry-run", "--detach", slurm.INSIDE)


def main(argv: list[str]) -> int:
    parser = Parser(
        "launch",
        "Start a job on the config's cluster, with horovodrun or through Slurm. If it fails,\n"
        "restart it from its last checkpoint.",
    )
    parser.add_config()
    parser.add_argument(
        "--dry-run", action="store_true", help="only print the horovodrun command or Slurm script"
    )
    parser.add_argument(
        "--detach", action="store_true", help="run in the background, and outlive this shell"
    )
    parser.add_argument(slurm.INSIDE, action="store_true", help=argparse.SUPPRESS)
    args = parser.read(argv)
    if detect().size > 1:
        raise UsageError("hvdtrain launch starts the ranks itself. Run it without a launcher.")
    # This host may be a login node, without the model's modules.
    config = load_config(sources_of(args), args.overrides, import_targets=False)
    folder = RunFolder(config.run.dir or new_run_dir())
    # Every attempt must find the same folder, however the user named it.
    arguments = [
        w for w in argv if w not in _OWN_FLAGS and not w.lstrip("+").startswith("run.dir=")
    ]
    arguments.append(command.literal("run.dir", str(folder.path)))

    if args.in_allocation:
        return _in_allocation(config, folder, arguments)
    if config.cluster.scheduler == "slurm":
        script = slurm.batch_script(config.cluster, folder.path, arguments)
        if not args.dry_run:
            slurm.check_build(config.cluster)
        print(script, end="", flush=True)
        if not args.dry_run:
            number = slurm.submit(script, _made(folder))
            print(f"Submitted job {number}. Follow it in {folder.path}/slurm-{number}.log")
        return 0
    slots = command.slots_to_use(config.cluster)
    start = functools.partial(command.horovodrun, config.cluster)
    if args.dry_run:
        settings = [f"{k}={shlex.quote(v)}" for k, v in config.cluster.variables().items()]
        print(*settings, shlex.join(start(slots, arguments)))
        return 0
    ssh_guard.install(config.cluster.hang_timeout)
    host_checks.require(slots, config.cluster.ssh_port)
    if args.detach:
        return _detach(folder, next(iter(slots)), arguments)
    look = functools.partial(_look, config, folder)
    return Supervisor(config, slots, arguments, start, look, tell=look).run()


def _look(config: Config, folder: RunFolder, host: str, order: str = "") -> Any:
    try:
        return run_status(host, str(folder.path), config.cluster.ssh_port, order)
    except UsageError:
        return None


def _in_allocation(config: Config, folder: RunFolder, arguments: list[str]) -> int:
    look = functools.partial(_look, config, folder)
    supervisor = Supervisor(
        config, {"localhost": 1}, arguments, lambda _, a: slurm.mpirun(config.cluster, a), look
    )
    supervisor.tell = look
    supervisor.may_restart = lambda: not slurm.is_ending()
    earlier = supervisor.summary("localhost")
    status = supervisor.run()
    summary = supervisor.summary("localhost")
    asked = supervisor.attempts.asked or supervisor.was_stopped
    unfinished = not asked and summary.get("status") != "finished"
    if unfinished and slurm.is_ending():
        say(
            "Slurm is taking this allocation back, so the job is not restarted in it. The run "
            "resumes from its last checkpoint."
        )
        # A job that leaves first counts as over, and Slurm would not requeue it.
        supervisor.attempts.pause(math.inf)
    # SIGUSR1 is Slurm's warning of the time limit. SIGTERM is scancel, which is final.
    warned = supervisor.attempts.asked == [signal.SIGUSR1] and status != 2
    # The warning may also kill a job that has already ended for a reason of its own.
    has_ended = summary != earlier and summary.get("status") in ENDED_WELL
    if warned and (summary["reason"] == Interruption.SIGNAL if has_ended else status):
        say("The time limit is near, so the job is put back in the queue.")
        return slurm.requeue()
    return status


def _detach(folder: RunFolder, first_host: str, arguments: list[str]) -> int:
    log = _made(folder) / "launch.log"
    with log.open("ab") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "hvdtrain", "launch", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    place = shlex.quote(f"{first_host}:{folder.path}".removeprefix("localhost:"))
    print(f"Running as process {process.pid}.\n  Follow it: tail -f {shlex.quote(str(log))}")
    print(f"  Pause it:  hvdtrain stop {place}")
    return 0


def _made(folder: RunFolder) -> Path:
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{folder} cannot be made: {error.strerror}. Change run.dir.") from error
    return folder.path
