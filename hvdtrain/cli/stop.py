"""`hvdtrain stop RUN`: ask a job to finish its step, save and exit."""

import time

from hvdtrain.checkpoint.backup.reading import is_mirror
from hvdtrain.cli.arguments import Parser
from hvdtrain.errors import ENDED_WELL, UsageError
from hvdtrain.launch.remote import split_place
from hvdtrain.monitor.run_status import run_status

# How long `launch` gets to notice, between two attempts.
_LAUNCH_SECONDS = 20


def main(argv: list[str]) -> int:
    parser = Parser("stop", "Make all ranks finish the same step, save and exit.")
    parser.add_argument("run", metavar="RUN", help="a run folder, as PATH or HOST:PATH")
    parser.add_argument("--ssh-port", type=int, help="the host's ssh port")
    parser.add_argument("--no-wait", action="store_true", help="return without waiting for it")
    args = parser.read(argv)
    host, path = split_place(args.run)
    if not host and is_mirror(path):
        raise UsageError("A job cannot be stopped through its mirror. Name its run folder.")
    facts = run_status(host, path, args.ssh_port, "stop")
    if not (facts["id"] or facts["live"] or facts["launched"]):
        raise UsageError(
            f"{args.run} is not a run folder. Give the path from the job's 'Run folder:' line."
        )
    if not (facts["live"] or facts["launched"]):
        print(f"No job is running in {args.run}.")
        return 0
    was_live = facts["live"]
    asked = (
        "the job to finish its step and save" if was_live else "launch not to start the job again"
    )
    print(f"Asked {asked}.", flush=True)
    if args.no_wait:
        return 0
    end = time.monotonic() + _LAUNCH_SECONDS
    while facts["live"] or (not was_live and facts["launched"] and time.monotonic() < end):
        time.sleep(1 if host else 0.2)
        facts = run_status(host, path, args.ssh_port)
        was_live |= facts["live"]
    summary = facts["summary"]
    saved = f"step {summary['checkpoint']:,}" if summary.get("checkpoint") else "none"
    if not was_live:
        outcome = (
            "hvdtrain launch has not answered yet, but will stop before its next restart"
            if facts["launched"]
            else "Stopped"
        )
        print(f"{outcome}. The last checkpoint is {saved}.")
    elif summary.get("status") in ENDED_WELL:
        print(f"{summary['status'].capitalize()} at step {summary['step']:,}.")
    else:
        print(f"The job failed to save; its last checkpoint is {saved}.")
        return 1
    return 0
