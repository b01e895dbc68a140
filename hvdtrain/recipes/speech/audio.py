"""Read, measure and resample audio, from a file or a command's output."""

import contextlib
import io
import json
import os
import subprocess
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.errors import is_transient
from hvdtrain.files import replace_file
from hvdtrain.recipes.extras import optional

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif", ".sph")
COMMAND_SECONDS = 120
# A recorder that is killed, or that writes to a pipe, leaves such a header before its samples.
NO_SAMPLES = "a header that gives a length of 0 (if there is sound, sox --ignore-length saves it)"

# A file's path, or {"command": ...}. No path can be mistaken for a command.
Origin = str | dict[str, str]


@contextlib.contextmanager
def _opened(origin: Origin) -> Iterator[Any]:
    library = optional("soundfile", "speech")
    try:
        with _content(origin) as content, library.SoundFile(content) as file:
            yield file
    except library.LibsndfileError as error:
        raise OSError(f"it is not readable audio ({error.error_string.rstrip('.')})") from None


def _content(origin: Origin) -> Any:
    if isinstance(origin, str):
        os.stat(origin)  # libsndfile would only say "System error"
        return contextlib.nullcontext(os.fsencode(origin))
    try:
        done = subprocess.run(
            origin["command"],
            shell=True,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_SECONDS,
            start_new_session=True,  # out of reach of a signal that asks the job to save
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"its command took over {COMMAND_SECONDS} s") from None
    if done.returncode:
        raise OSError(f"its command failed ({done.stderr.decode(errors='replace').strip()[-200:]})")
    return io.BytesIO(done.stdout)


def read(origin: Origin, start: float = 0, seconds: float | None = None) -> tuple[np.ndarray, int]:
    """Return samples and their rate. Channels are averaged."""
    with _opened(origin) as file:
        if start:
            file.seek(min(round(start * file.samplerate), file.frames))
        count = -1 if seconds is None else round(seconds * file.samplerate)
        return file.read(count, "float32", always_2d=True).mean(1), file.samplerate


def length(origin: Origin) -> float:
    with _opened(origin) as file:
        # A FLAC stream's 0 means unknown, for which libsndfile gives its largest count.
        return file.frames / file.samplerate if file.frames < 2**62 else 0.0


def resampled(samples: np.ndarray, rate: float, wanted: int) -> np.ndarray:
    return samples if rate == wanted else optional("soxr", "speech").resample(samples, rate, wanted)


def lengths(origins: Iterable[Origin], notes: Path) -> list[float | str]:
    """Return each one's seconds, or why it has none. `notes` remembers unchanged files."""
    try:
        known = json.loads(notes.read_bytes())
    except (OSError, ValueError):
        known = {}
    found: dict[str, float] = {}

    def measure(origin: Origin) -> float | str:
        try:
            status = os.stat(origin) if isinstance(origin, str) else None
            key = ascii((origin, status and (status.st_size, status.st_mtime_ns)))
            if key not in found:
                found[key] = known.get(key) or length(origin)
            return found[key]
        except FileNotFoundError:
            return f"{origin} does not exist"
        except OSError as error:
            if is_transient(error):
                raise  # or a fault of the moment would change the dataset
            return f"{origin}: {error}" if isinstance(origin, str) else str(error)

    optional("soundfile", "speech")
    origins = list(origins)
    parts = [origins[start : start + 64] for start in range(0, len(origins), 64)]
    with ThreadPoolExecutor(16) as pool:
        results = [r for part in pool.map(lambda p: list(map(measure, p)), parts) for r in part]
    if found != known:
        replace_file(notes, json.dumps(found))
    return results


class Finder:
    """Resolves a manifest's relative paths: from here, or else from a folder above the manifest."""

    def __init__(self, manifest: str | Path) -> None:
        self._bases = [os.getcwd(), *map(str, Path(manifest).absolute().parents)]

    def __call__(self, path: str) -> str:
        if os.path.isabs(path := os.path.expanduser(path)):
            return path
        places = [os.path.join(base, path) for base in self._bases]
        return next(filter(os.path.exists, places), places[0])
