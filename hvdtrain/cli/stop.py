"""`hvdtrain stop RUN`: ask a job to finish its step, save and exit."""

import time

from hvdtrain.cli.arguments import Parser
from hvdtrain.errors import UsageError
from hvdtrain.launch.remote import split_place
from hvdtrain.monitor.run_status import run_status


def main(argv: list[str]) -> int:
    parser = Parser("stop", "Make all ranks finish the same step, save and exit.")
    parser.add_argument("run", metavar="RUN", help="a run folder, as PATH or HOST:PATH")
    parser.add_argument("--ssh-port", type=int, help="the host's ssh port")
    parser.add_argument("--no-wait", action="store_true", help="return without waiting for it")
    args = parser.read(argv)
    host, path = split_place(args.run)
    facts = run_status(host, path, args.ssh_port, stop=True)
    if not (facts["id"] or facts["live"]):
        raise UsageError(f"{args.run} is not a run folder. Give it as the job printed it.")
    if not facts["live"]:
        print(f"No job is running in {args.run}.")
        return 0
    print("Asked the job to finish its step and save.", flush=True)
    if args.no_wait:
        return 0
    while facts["live"]:
        time.sleep(1 if host else 0.2)
        facts = run_status(host, path, args.ssh_port)
    summary = facts["summary"]
    if summary.get("status") not in ("paused", "finished"):
        print(f"The job failed to save; its last checkpoint is step {summary.get('checkpoint')}.")
        return 1
    print(f"{summary['status'].capitalize()} at step {summary['step']:,}.")
    return 0
