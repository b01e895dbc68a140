"""The commands. Each is a module here with `main(argv) -> exit status`."""

import difflib
import importlib
import io
import os
import sys
import time

from hvdtrain.distributed.advice import gpu_fault
from hvdtrain.distributed.launcher import detect
from hvdtrain.errors import JobError, ReportedError, UsageError

COMMANDS = {
    "setup": "build and install Horovod for this environment",
    "doctor": "check a cluster's hosts and network links",
    "bundle": "write an offline installer for a host that cannot reach a package index",
    "selftest": "run short real jobs that test training, failures and resuming on this hardware",
    "check": "test your task and data for mistakes that train without an error",
    "launch": "start a job on a cluster, and restart it when it fails",
    "stop": "make a running job save a checkpoint and exit",
    "status": "show a run's progress and state",
    "report": "write one HTML page about one run or several",
    "plan": "show what a config would train, and predict its time on more ranks",
    "eval": "evaluate a trained model, from a run folder or an export",
    "predict": "run a trained model on new data",
    "export": "write a trained model to a folder that does not need its run",
}


def main(argv: list[str] | None = None) -> int:
    """Run the command that `argv` names, or train when it names none."""
    args = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks
    try:
        name, args = _split_command(args)
        return importlib.import_module(f"hvdtrain.cli.{name}").main(args)
    except ReportedError as error:
        if gpu_fault():
            os._exit(error.exit_status)  # freeing its tensors would abort
        return error.exit_status
    except JobError as error:
        # Before the ranks have met, each finds the same fault. Rank 0 gets time to speak, and the
        # launcher then ends the others; if it does not, the fault was theirs alone.
        time.sleep(10 if detect().rank else 0)
        print(f"Error: {error}", file=sys.stderr, flush=True)
        return error.exit_status


def _split_command(args: list[str]) -> tuple[str, list[str]]:
    if not args or args[0].startswith(("-", "~")) or "=" in args[0]:
        return "train", args
    if args[0] in COMMANDS:
        return args[0], args[1:]
    close = difflib.get_close_matches(args[0], COMMANDS, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "To train, give KEY=VALUE overrides alone."
    raise UsageError(f"{args[0]!r} is not a command ({', '.join(COMMANDS)}). {hint}")
