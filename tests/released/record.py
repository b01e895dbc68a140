"""The release's answers, and how today's are compared with them."""

import json
import math
from pathlib import Path

# Written by generate.py.
RELEASE = Path(__file__).parent / "4443638"


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text(encoding="utf-8"))


def lost(old, new, tolerance=0.0, where=""):
    """Return all in `old` that `new` lacks or has otherwise. New keys are welcome."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{where}/{key} is gone" for key in old if key not in new]
        pairs = [(key, old[key], new[key]) for key in old if key in new]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        gone, pairs = [], zip(range(len(old)), old, new, strict=True)
    else:
        same = type(old) is type(new) and (
            math.isclose(old, new, rel_tol=tolerance) if isinstance(old, float) else old == new
        )
        return [] if same else [f"{where} was {old!r}, and is {new!r}"]
    return gone + [line for k, a, b in pairs for line in lost(a, b, tolerance, f"{where}/{k}")]


def assert_kept(old, new, tolerance=0.0):
    if lines := lost(old, new, tolerance):
        raise AssertionError("\n".join(["Not as in the release:", *lines]))


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def output(hvdtrain, *arguments, **options):
    """Run a command that must succeed. `hvdtrain` is the harness's function, or the generator's."""
    result = hvdtrain(*map(str, arguments), **options)
    assert result.status == 0, result.stdout + result.stderr
    return result.stdout
