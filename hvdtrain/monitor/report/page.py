"""Fill the report's template. All text from a run is escaped."""

import itertools
import time
from pathlib import Path
from typing import Any

import jinja2

import hvdtrain
from hvdtrain.checkpoint.run_folder import MEDIA
from hvdtrain.monitor import git
from hvdtrain.monitor.console import format_scores
from hvdtrain.monitor.report import charts
from hvdtrain.monitor.report.history import History
from hvdtrain.monitor.report.samples import read_samples
from hvdtrain.text import byte_size, plural, some

MOST_RUNS = len(charts.COLOURS)
_MOST_CHARTS, _MOST_EVENTS = 12, 40
# Bytes of logged text and images, for all of a page's runs.
_MEDIA_BYTES = 8_000_000
_MOST_COMMITS = 8
_TITLES = {"lr": "learning rate", "grad_norm": "gradient norm", "noise_scale": "noise scale"}


def render(runs: list[History]) -> str:
    keys = list(dict.fromkeys(key for run in runs for key in run.curves))
    metrics = [f"{run.config.get('eval.metric')}" for run in runs]
    scores = [key for key in keys if key.startswith("val/")]
    scores.sort(key=lambda key: (not key.endswith(tuple(metrics)), not key.endswith("loss")))
    training = [key for key in keys if not key.startswith(("val/", "speed/"))]
    training.sort(key=lambda key: (key != "loss", key != "lr"))
    rates = [
        k
        for k in keys
        if k.startswith("speed/") and k.endswith(("_second", "padding", "gpu_use", "memory"))
    ]
    sections = [
        {
            "title": title,
            "charts": [(_title(key), charts.curve(key, runs)) for key in group[:_MOST_CHARTS]],
            "left_out": [_title(key) for key in group[_MOST_CHARTS:]],
        }
        for title, group in (("Training", training), ("Scores", scores), ("Throughput", rates))
        if group
    ]
    settings = {
        key: [_shown(run.config.get(key, "(unset)")) for run in runs]
        for key in sorted({key for run in runs for key in run.config})
    }
    overview = [_overview(run) for run in runs]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.from_string(Path(__file__).with_name("page.html").read_text()).render(
        version=hvdtrain.__version__,
        runs=[
            _details(run, colour, _MEDIA_BYTES // len(runs))
            for run, colour in zip(runs, charts.COLOURS, strict=False)
        ],
        overview={
            k: [each[k] for each in overview] for k in overview[0] if any(e[k] for e in overview)
        },
        sections=sections,
        settings=settings,
        differences={k: v for k, v in settings.items() if len(set(v)) > 1 and k != "run.dir"},
    )


def _title(key: str) -> str:
    name = key.removeprefix("val/").removeprefix("speed/")
    return _TITLES.get(name, name.replace("_", " ") if key.startswith("speed/") else name)


def _shown(value: Any) -> str:
    return (
        {None: "null", True: "true", False: "false"}[value]
        if isinstance(value, bool | None)
        else str(value)
    )


def _overview(run: History) -> dict[str, str]:
    summary, hosts = run.summary, run.environment.get("hosts", {})
    speed, total = summary.get("speed") or {}, summary.get("total_steps")
    reason = (
        summary.get("reason") or (summary.get("error") or {}).get("report", "").partition("\n")[0]
    )
    return {
        "State": f"{run.state} ({reason})" if reason else run.state,
        "Step": f"{summary.get('step', 0):,}" + (f" of {total:,}" if total else ""),
        "Cluster": f"{plural(sum(hosts.values()), 'rank')} on {plural(len(hosts), 'host')}",
        "Commit": _commits(run),
        "Scores": format_scores(summary.get("val") or {}),
        "Best": format_scores(summary.get("best") or {}),
        "Speed": (
            speed
            and (
                f"{speed['examples_per_second']:,g} examples/s; each rank sends "
                f"{byte_size(speed['bytes_sent'])} per step, and uses up to "
                f"{byte_size(speed['memory'])} of memory"
            )
        )
        or "",
        "Verdict": (summary.get("diagnosis") or {}).get("text", ""),
        "Batch size": (summary.get("noise_scale") or {}).get("text", ""),
        "Damaged lines": f"{run.damaged_lines:,} left out" if run.damaged_lines else "",
    }


def _commits(run: History) -> str:
    """Name each job's commit, once for the jobs in a row that share it."""
    if not any(facts.get("root") for facts in run.git.values()):
        return ""
    groups = itertools.groupby(run.git, lambda job: git.in_words(run.git[job]))
    found = [(text, next(jobs).removeprefix("job-").lstrip("0")) for text, jobs in groups]
    lines = [f"from job {job}: " * (len(found) > 1) + text for text, job in found]
    return "\n".join(lines[-_MOST_COMMITS:])


def _details(run: History, colour: str, media_bytes: int) -> dict[str, Any]:
    """Checkpoints in a row share one line of the history."""
    rows: list[dict[str, Any]] = []
    for event in run.events:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.get("time", 0)))
        kind, step = event.get("event"), event["step"]
        if kind == "checkpoint" and rows and rows[-1]["event"] == kind:
            count, first = rows[-1]["count"] + 1, rows[-1]["first"]
            rows[-1].update(
                when=when,
                step=step,
                count=count,
                note=f"the last of {count:,} since step {first:,}",
            )
        else:
            note = (
                plural(event["world_size"], "rank")
                if "world_size" in event
                else event.get("reason", "")
            )
            rows.append(
                {"when": when, "event": kind, "step": step, "note": note, "count": 1, "first": step}
            )
    timed = (run.summary.get("timing") or {}).get("steps")
    media, left_out = read_samples(run.folder / MEDIA, media_bytes)
    return {
        "name": run.name,
        "media": media,
        "media_left_out": some(left_out, 20),
        "colour": colour,
        "time_by_rank": charts.time_by_rank(run) if timed else None,
        "events": rows[-_MOST_EVENTS:],
        "earlier_events": max(0, len(rows) - _MOST_EVENTS),
    }
