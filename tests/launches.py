"""Count what a full-size speech recipe's training step gives the stand-in GPU."""

import json
import sys

import numpy as np

import hvdtrain
from hvdtrain.recipes.made_up import Utterances
from hvdtrain.selftest import workloads

# The first step ends with a rehearsed save, and the fourth measures the noise scale too.
STEPS = 2
# These take seconds on a CPU. Widths change only the engine's work on the gradients' buckets:
# the full ones add 10 and 41 launches.
NARROW = {
    "librispeech_mmi": ["model.width=8"],
    "librispeech_grapheme": ["model.width=4", "model.channels=2", "model.attention=4"],
}


class Longest(Utterances):
    """Each lasts all of `seconds`. Graphemes come at a fast reader's rate: 295 in 17 s."""

    def __init__(self, count, seconds, units):
        super().__init__(count, seconds, units)
        if units["kind"] == "graphemes":
            self._words_a_second = 3.5

    def _lengths(self, longest):
        return np.full(self._count, longest)


class Traffic(hvdtrain.Hook):
    """Writes each step's launches and copies from unpinned memory to traffic.json."""

    def on_start(self, run):
        self.steps = {}

    def on_step(self, run, metrics):
        traffic = sys.modules["standin.traffic"]
        self.steps[run.step] = {
            "launches": traffic.launches.total(),
            "unpinned": [*traffic.unpinned],
        }
        traffic.launches.clear()
        traffic.unpinned.clear()

    def on_end(self, run, summary):
        if run.folder:
            (run.folder / "traffic.json").write_text(json.dumps(self.steps))


def settings(name):
    """Return the selftest's GPU workload, with narrow layers."""
    words = workloads.full_size(name, ranks=1, on_gpu=True, steps=STEPS).overrides
    words = [
        word.replace("hvdtrain.recipes.made_up.Utterances", f"{__name__}.Longest") for word in words
    ]
    return [*words, *NARROW[name], "loader.workers=0", f"hooks.traffic._target_={__name__}.Traffic"]


def in_step(folder, step=STEPS):
    return json.loads((folder / "traffic.json").read_text())[str(step)]
