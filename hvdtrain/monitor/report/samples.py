"""The logged text and images that a report shows: a few steps of each name, within a size limit."""

import base64
import contextlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_MOST_NAMES, _STEPS_SHOWN, _LONGEST_SIDE, _LARGEST_PNG = 24, 4, 600, 150_000


def read_samples(file: Path, room: int) -> tuple[list[dict[str, Any]], list[str]]:
    """Return each name with some of its steps, in `room` bytes; and the names that do not fit."""
    if not file.exists():
        return [], []
    shown: list[dict[str, Any]] = []
    left_out = []
    with file.open("rb") as stream:
        starts: dict[tuple[str, bool], list[int]] = {}
        for line in iter(stream.readline, b""):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                key = str(entry["name"]), "text" in entry
                starts.setdefault(key, []).append(stream.tell() - len(line))
        for (name, _), places in starts.items():
            samples = []
            # From the last step to the first, evenly.
            spread = np.linspace(len(places) - 1, 0, min(len(places), _STEPS_SHOWN)).round()
            for number in spread.astype(int) if len(shown) < _MOST_NAMES else ():
                stream.seek(places[number])
                with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                    sample = _sample(json.loads(stream.readline()))
                    if (size := len(sample["text"]) * 5 + len(sample["address"])) <= room:
                        samples.append(sample)  # escaping makes a character five at most
                        room -= size
            if samples:
                shown.append({"name": name, "count": len(places), "samples": samples[::-1]})
            else:
                left_out.append(name)
    return shown, left_out


def _sample(entry: dict[str, Any]) -> dict[str, Any]:
    sample = {"step": int(entry["step"]), "text": str(entry.get("text", "")), "address": ""}
    if "text" in entry:
        return sample
    image: Image.Image = Image.open(io.BytesIO(base64.b64decode(entry["png"])), formats=["png"])
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file := io.BytesIO(), kind := "png")
    if file.tell() > _LARGEST_PNG:
        image.convert("RGB").save(file := io.BytesIO(), kind := "jpeg", quality=85)
    address = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {**sample, "address": address, "is_small": max(image.size) < _LONGEST_SIDE / 2}
