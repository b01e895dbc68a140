"""What a report needs of a run folder, read once."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from hvdtrain.checkpoint import run_folder as names
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.config.schema import flatten
from hvdtrain.config.trees import from_yaml
from hvdtrain.errors import UsageError
from hvdtrain.garbage_collection import automatic_collection
from hvdtrain.monitor.job_record import GIT
from hvdtrain.monitor.run_status import state_of

_NOT_CURVES = ("step", "epoch", "time", "examples", "skipped", "speed", "val")


@dataclass
class History:
    """`curves` holds each figure's steps and values, by names such as loss and val/bleu."""

    name: str
    folder: Path
    state: str
    summary: dict[str, Any]
    environment: dict[str, Any]
    config: dict[str, Any]
    events: list[dict[str, Any]] = field(default_factory=list)
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    # What git said of the code, by the name of each job's record.
    git: dict[str, dict[str, Any]] = field(default_factory=dict)
    damaged_lines: int = 0


def read_history(path: str, name: str) -> History:
    folder = RunFolder.existing(path)
    try:
        config = flatten(from_yaml((folder.path / names.CONFIG).read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"{folder.path / names.CONFIG} cannot be read: {error}") from error
    summary, environment = folder.read(names.SUMMARY), folder.read(names.ENVIRONMENT)
    state = state_of(folder.is_live(), summary)
    history = History(name, folder.path, state, summary, environment, config)
    for job in sorted(folder.path.glob(f"{names.JOBS}/job-*")):
        if facts := folder.read(f"{names.JOBS}/{job.name}/{GIT}"):
            history.git[job.name] = facts
    history.events = [line for part in _lines(folder.path / names.EVENTS, history) for line in part]
    parts: dict[str, list[np.ndarray]] = {}
    with automatic_collection(False):  # it would walk each part's objects many times over
        for lines in _lines(folder.path / names.METRICS, history):
            for key, points in _curves(lines):
                parts.setdefault(key, []).append(points)
    history.curves = {key: np.concatenate(points, axis=1) for key, points in parts.items()}
    return history


def _lines(file: Path, history: History) -> Iterator[list[dict[str, Any]]]:
    """Yield a few megabytes of lines at a time. Parsing them as one array is the quickest way."""
    if not file.exists():
        return
    with file.open("rb") as stream:
        while texts := stream.readlines(2**22):
            try:
                lines = json.loads(b"[%b]" % b",".join(texts))
            except ValueError:
                lines = [_parsed(text) for text in texts if text.strip()]
            good = [line for line in lines if isinstance(line, dict) and "step" in line]
            history.damaged_lines += len(lines) - len(good)
            yield good


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _curves(lines: list[dict[str, Any]]) -> Iterator[tuple[str, np.ndarray]]:
    groups = {"": [line for line in lines if "val" not in line]}
    for group in ("val", "speed"):
        groups[f"{group}/"] = [
            {**line[group], "step": line["step"]} for line in lines if group in line
        ]
    for prefix, rows in groups.items():
        steps = np.array([row["step"] for row in rows], float)
        for key in sorted(set().union(*rows).difference(_NOT_CURVES)):
            try:
                values = np.array([row.get(key) for row in rows], float)
            except (TypeError, ValueError):
                continue  # text, such as a BLEU signature
            if values.ndim == 1 and (known := np.isfinite(values)).any():
                yield prefix + key, np.stack([steps[known], values[known]])
