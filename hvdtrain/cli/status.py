"""`hvdtrain status RUN`: say how a run is doing."""

import contextlib
import sys
import time
from typing import Any

from hvdtrain.cli.arguments import Parser
from hvdtrain.errors import ENDED_WELL, UsageError
from hvdtrain.files import to_json
from hvdtrain.launch.remote import split_place
from hvdtrain.monitor import git
from hvdtrain.monitor.console import format_scores
from hvdtrain.monitor.run_status import run_status, state_of
from hvdtrain.text import duration, plural

_WATCH_SECONDS = 2


def main(argv: list[str]) -> int:
    parser = Parser("status", "Show a run's state, progress and scores, and what limits its speed.")
    parser.add_argument(
        "run", metavar="RUN", help="a run folder, as PATH or HOST:PATH, or its checkpoint.mirror"
    )
    parser.add_argument("--watch", action="store_true", help="keep showing it until the job ends")
    parser.add_argument("--json", action="store_true", help="print a line of JSON")
    parser.add_argument("--ssh-port", type=int, help="the host's ssh port")
    args = parser.read(argv)
    host, path = split_place(args.run)
    shown = None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            facts = run_status(host, path, args.ssh_port)
            if not (facts["id"] or facts["live"]):
                raise UsageError(
                    f'{args.run} is not a run folder. Use the path that the job printed after "Run '
                    'folder:".'
                )
            status = _status(facts)
            text = to_json(status) if args.json else _describe(args.run, status, facts)
            if text != shown:
                clear = args.watch and not args.json and sys.stdout.isatty()
                print("\033[H\033[J" * clear + text, end="", flush=True)
            if not (args.watch and facts["live"]):
                break
            shown = text
            time.sleep(_WATCH_SECONDS)
    return 0


def _status(facts: dict[str, Any]) -> dict[str, Any]:
    summary, left = facts["summary"], None
    state, timing = state_of(facts["live"], summary), summary.get("timing") or {}
    if state in ("running", "paused") and (steady := timing.get("steady", {})).get("steps"):
        pace = steady["seconds"] / steady["steps"]
        left = max(0, summary["total_steps"] - summary["step"]) * pace
    kept = {key: value for key, value in summary.items() if key != "timing"}
    return {
        **kept,
        "status": state,
        "seconds_left": left,
        "seconds_since_news": round(facts["age"]),
    }


def _describe(name: str, status: dict[str, Any], facts: dict[str, Any]) -> str:
    state, lines = status["status"], {}
    key = "checkpoint.mirror" if facts.get("mirror") else "run.dir"
    reason = f" ({status['reason']})" if state in ENDED_WELL else ""
    if "step" in status:
        step, total = status["step"], status.get("total_steps")
        share = f" of {total:,} ({step / total:.0%})" if total else ""
        lines["Step"] = f"{step:,}{share}, on {plural(status['world_size'], 'rank')}"
    if speed := status.get("speed"):
        lines["Speed"] = (
            f"{speed['steps_per_second']:,g} steps/s, {speed['examples_per_second']:,g} examples/s"
        )
    if status["seconds_left"] is not None:
        lines["ETA"] = duration(status["seconds_left"]) + " after a resume" * (state == "paused")
    if status.get("val"):
        lines["Scores"] = format_scores(status["val"])
    if status.get("best"):
        lines["Best"] = format_scores(status["best"])
    lines["Saved"] = f"step {status['checkpoint']:,}" if status.get("checkpoint") else "not yet"
    if backups := status.get("backups"):
        held = (
            f"{f'step {step:,}' if step else 'nothing yet'} in {place}"
            for place, step in backups.items()
        )
        lines["Backups"] = "; ".join(held)
    if facts.get("git", {}).get("root"):
        lines["Commit"] = git.in_words(facts["git"])
    for label, topic in (("Verdict", "diagnosis"), ("Noise", "noise_scale")):
        if status.get(topic):
            lines[label] = status[topic]["text"]
    since = duration(status["seconds_since_news"])
    if state == "failed":
        lines["Error"] = status["error"]["report"].replace("\n", "\n" + " " * 11)
    elif state == "dead":
        lines["Error"] = (
            "The job has exited without reporting an error, as when it is killed or its host is "
            f"lost. Its last update was {since} ago."
        )
    elif facts["live"] and facts.get("mirror"):
        lines["Note"] = f"A mirror cannot tell if the job still runs. It was updated {since} ago."
    elif state == "running" and status["seconds_since_news"] > 60:
        lines["Note"] = f"No step has ended for {since}. The job is evaluating, saving or stuck."
    if state in ("failed", "dead") and facts.get("launched"):
        lines["Resume"] = "hvdtrain launch is restarting it, unless that has been killed too"
    elif state in ("paused", "failed", "dead"):
        lines["Resume"] = f"run the same command again, with this {key}"
    return f"{name}: {state}{reason}\n" + "".join(f"  {k:9}{v}\n" for k, v in lines.items())
