"""The report's pictures, as SVG in data addresses: no script in them can run."""

import base64
import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from hvdtrain.monitor.report.history import History
from hvdtrain.monitor.timings import PHASES

# Okabe and Ito's colours, which colour-blind readers can tell apart, and a grey.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_PHASE_COLOURS = {
    "compute": "#009e73",
    "optimizer": "#8fd6c0",
    "data": "#e69f00",
    "communication": "#0072b2",
    "waiting": "#d55e00",
    "evaluation": "#cc79a7",
    "saving": "#56b4e9",
    "other": "#bbbbbb",
}
_POINTS, _MOST_BARS, _MOST_MARKS = 400, 64, 60
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}


def curve(key: str, runs: list[History]) -> str:
    """Draw a figure against the step. A long run gets its mean, and a band for the extremes."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((4.8, 2.7))
        figure.subplots_adjust(0.14, 0.17, 0.97, 0.97)
        axes = figure.subplots()
        for run, colour in zip(runs, COLOURS, strict=False):
            if key not in run.curves:
                continue
            steps, values = run.curves[key]
            if len(steps) > _POINTS:
                starts = np.linspace(0, len(steps), _POINTS, endpoint=False).astype(int)
                counts = np.diff(starts, append=len(steps))
                low, high = (each.reduceat(values, starts) for each in (np.minimum, np.maximum))
                steps, values = (np.add.reduceat(each, starts) / counts for each in (steps, values))
                axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.plot(steps, values, "o-" if len(steps) < 40 else "-", color=colour, lw=1.3, ms=3)
            for step in _steps_of(run, "resumed"):
                axes.axvline(step, color=colour, linestyle=":", linewidth=1)
            if key == "loss":
                saved = _steps_of(run, "checkpoint")
                axes.plot(
                    saved,
                    [0] * len(saved),
                    "^",
                    color=colour,
                    ms=5,
                    clip_on=False,
                    transform=axes.get_xaxis_transform(),
                )
        known = np.concatenate([run.curves[key][1] for run in runs if key in run.curves])
        if key.endswith(("loss", "norm", "scale")) and 0 < 30 * known.min() < known.max():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.tick_params(which="minor", labelleft=False)
        elif key.startswith("speed/"):
            axes.set_ylim(0, known.max() * 1.1 or 1)
        if known.max() >= 1e4:
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel("step")
        axes.grid()
        return _address(figure)


def time_by_rank(run: History) -> str:
    """Draw each rank's phases as a stacked bar; past 64 ranks, neighbours share one."""
    rows, placements = run.summary["timing"]["ranks"], run.environment.get("ranks", [])
    groups = np.array_split(np.arange(len(rows)), min(len(rows), _MOST_BARS))
    hosts = {placement["rank"]: placement["host"][:18] for placement in placements}
    labels = [f"{hosts.get(g[0], '')}  {g[0]}" + f"-{g[-1]}" * (len(g) > 1) for g in groups]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((11, 1.1 + 0.22 * len(groups)), layout="constrained")
        axes, left = figure.subplots(), np.zeros(len(groups))
        for phase in sorted(PHASES, key=list(_PHASE_COLOURS).index):
            seconds = [np.mean([rows[rank][phase] for rank in group]) for group in groups]
            axes.barh(
                range(len(groups)), seconds, 0.8, left, color=_PHASE_COLOURS[phase], label=phase
            )
            left += seconds
        axes.set_yticks(range(len(groups)), labels)
        axes.set(ylim=(len(groups) - 0.5, -0.5), xlabel="seconds")
        figure.legend(loc="outside upper center", ncols=len(PHASES), frameon=False)
        return _address(figure)


def _steps_of(run: History, event: str) -> list[int]:
    steps = [each["step"] for each in run.events if each.get("event") == event]
    return steps[:: -(-len(steps) // _MOST_MARKS) or 1]


def _address(figure: Any) -> str:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text
        figure.savefig(
            content, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
