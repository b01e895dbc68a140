"""lhotse's cut manifests. lhotse reads the cuts, once their sources have been vetted here."""

import copy
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hvdtrain import UsageError
from hvdtrain.data.formats.records import read_json
from hvdtrain.recipes.extras import optional
from hvdtrain.recipes.speech import audio
from hvdtrain.recipes.speech.dataset import SLACK_SECONDS, Speech
from hvdtrain.recipes.speech.features import Features
from hvdtrain.recipes.speech.index import Utterance

# lhotse's other kinds of storage unpickle, run commands or reach the network.
_STORAGE = (
    *("numpy_files", "numpy_hdf5"),
    *("lilcom_files", "lilcom_chunky", "lilcom_hdf5", "chunked_lilcom_hdf5"),
)
_COUNTS = {"channel", "channels", "sampling_rate", "num_samples", "num_frames", "num_features"}
# The extractors whose features are Kaldi's log-mel. "fbank" is torchaudio's.
_LOG_MEL = ("kaldi-fbank", "kaldifeat-fbank", "fbank")


class LhotseCuts(Speech):
    """`path` is a .jsonl or .json manifest, plain or gzip, or a list of them."""

    def utterances(self) -> Iterator[Utterance]:
        found = []
        for path in self.paths:
            find = functools.lru_cache(4096)(audio.Finder(path))
            found += [self._utterance(entry, where, find) for where, entry in self._entries(path)]
        lengths = iter(self.lengths(origin for _, origins in found for origin in origins))
        for utterance, origins in found:
            measured = [next(lengths) or f"{origin} has {audio.NO_SAMPLES}" for origin in origins]
            faults = [fault for fault in measured if isinstance(fault, str)]
            utterance.fault = utterance.fault or next(iter(faults), None)
            yield utterance

    def _entries(self, path: str) -> Iterator[tuple[str, Any]]:
        for unit, number, entry in read_json(path, self.encoding):
            yield f"{path}, {unit} {number},", entry

    def _utterance(self, entry: Any, where: str, find: Any) -> tuple[Utterance, list[audio.Origin]]:
        if not isinstance(entry, dict) or not str(entry.get("type")).endswith("Cut"):
            raise UsageError(
                f"{where} is not a cut. Make cuts of recordings and supervisions with: "
                "lhotse cut simple -r RECORDINGS -s SUPERVISIONS CUTS.jsonl.gz"
            )
        origins: list[audio.Origin] = []
        lacks: dict[str, str] = {}
        try:
            self._vet(entry, where, find, origins, lacks)
            cut = _cut(entry)
            said = sorted(
                (s for s in cut.supervisions if s.text is not None), key=lambda s: s.start
            )
            times = [cut.start, cut.duration, *(x for s in said for x in (s.start, s.duration))]
            if not all(isinstance(x, int | float) and math.isfinite(x) for x in times):
                raise ValueError(f"its starts and durations must be numbers, but are {times}")
            stored = _stored(cut) if cut.has_features and "features" not in lacks else None
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{where} is not a cut that lhotse can read ({error!r}).") from error
        text = " ".join(str(s.text) for s in said) if said else None
        fault = lacks.get("audio") if cut.has_recording else "it has no recording"
        if fault and "features" in lacks:
            fault += f", and {lacks['features']}"
        utterance = Utterance(str(cut.id), text, cut.duration, entry, fault, stored)
        # A supervision that reaches out of its cut has words that cannot be heard there.
        if any(s.start <= -SLACK_SECONDS or s.end >= cut.duration + SLACK_SECONDS for s in said):
            utterance.text_fault = (
                "a supervision that reaches outside the cut (lhotse's trim_to_supervisions, with "
                "keep_overlapping=False, makes cuts that fit)"
            )
        return utterance, origins

    def _vet(
        self, node: Any, where: str, find: Any, origins: list[audio.Origin], lacks: dict[str, str]
    ) -> None:
        """Make a cut's paths absolute, and note its audio and what it lacks."""
        if isinstance(node, dict):
            for unused in ("custom", "alignment"):
                node.pop(unused, None)
            for name in _COUNTS & node.keys():
                node[name] = _whole(node[name])
            for source in node.get("sources", []):
                if source["type"] == "file":
                    origins.append(path := find(source["source"]))
                    source["source"] = path
                elif source["type"] != "command":
                    lacks["audio"] = f"its audio is of the type {source['type']}, not a file"
                elif self.allow_commands:
                    origins.append({"command": source["source"]})
                else:
                    raise UsageError(
                        f"{where} has a shell command: {source['source'][:200]!r}. "
                        "If you trust all of the file, set data.allow_commands=true."
                    )
            if (storage := node.get("storage_type")) in _STORAGE:
                node["storage_path"] = path = find(node["storage_path"])
                file = os.path.join(path, node["storage_key"]) if "files" in storage else path
                if not os.path.exists(file):
                    lacks["features"] = f"{file} does not exist"
            elif storage:
                lacks["features"] = f"features stored as {storage} are not read"
        for child in node.values() if isinstance(node, dict) else node:
            if isinstance(child, dict | list):
                self._vet(child, where, find, origins, lacks)

    def read_audio(self, utterance: Utterance) -> tuple[np.ndarray, int]:
        cut = _cut(utterance.source)
        errors = _lhotse().audio.utils
        try:
            return cut.load_audio().mean(0, dtype=np.float32), cut.sampling_rate
        except (errors.AudioLoadingError, errors.DurationMismatchError, ValueError) as error:
            raise OSError(f"lhotse says: {str(error).splitlines()[0][:300]}") from error

    def read_stored(self, utterance: Utterance) -> torch.Tensor:
        frames = torch.tensor(_cut(utterance.source).load_features(), dtype=torch.float32)
        return frames.mean(0) if frames.dim() == 3 else frames


def _whole(value: Any) -> Any:
    """A manifest that has been through a data frame has 16000.0, where lhotse needs 16000."""
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _stored(cut: Any) -> Features:
    kind = getattr(cut, "features_type", None)  # padding has none
    extractor = None if kind in _LOG_MEL else kind
    return Features(
        "kaldi", cut.sampling_rate, cut.num_features, cut.frame_shift, extractor=extractor
    )


def _cut(entry: dict[str, Any]) -> Any:
    return _lhotse().cut.set.deserialize_cut(copy.deepcopy(entry))


@functools.cache
def _lhotse() -> Any:
    library = optional("lhotse", "speech")
    # Its default falls back on ffmpeg and sph2pipe, by a shell line with the file's name in it.
    library.set_current_audio_backend("LibsndfileBackend")
    return library
