"""Hooks and data that watch what passes between host and stand-in GPU, and who loads."""

import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import ClassVar

import psutil
import torch
from toys import RANK, ConvNet, Pictures

import hvdtrain
from hvdtrain.checkpoint import store
from hvdtrain.distributed.horovod_world import GlooWorld
from hvdtrain.training.saving import Saver


class Traffic(hvdtrain.Hook):
    """Writes RUN.RANK.json. With `late`, a checkpoint's tensors are read that many seconds late."""

    def __init__(self, late=0):
        self.late, self.saves = late, []

    def on_start(self, run):
        from standin import device

        def save(saver, progress):
            waits, copies = len(device.waits), len(device.copies)
            self._save(saver, progress)
            files = Counter(Path(file).name for _, file, _ in device.waits[waits:])
            down = [each for each in device.copies[copies:] if not each[0]]
            pinned = sum(size for _, is_pinned, size, _ in down if is_pinned)
            self.saves.append({"waits": files, "pinned": pinned})

        def write(*arguments):
            time.sleep(self.late)
            self._write(*arguments)

        self._save, self._write, self._pins = Saver.save, store.write, len(device.registered)
        Saver.save, store.write = save, write

    def on_end(self, run, summary):
        from standin import device

        Saver.save, store.write = self._save, self._write
        up = [pinned for to_gpu, pinned, _, file in device.copies if "transfer" in file and to_gpu]
        found = {"saves": self.saves, "registered": device.registered[self._pins :]}
        found |= {"batches": [up.count(True), up.count(False)], "broadcasts": list(broadcasts)}
        Path(f"{run.config['run']['dir']}.{RANK}.json").write_text(json.dumps(found))
        broadcasts.clear()


broadcasts = []


def _noting(world, tensor, name, broadcast=GlooWorld.broadcast):
    broadcasts.append((tensor.device.type, tensor.nbytes))
    broadcast(world, tensor, name)


if "STANDIN_GPUS" in os.environ:  # weights travel before any hook starts
    GlooWorld.broadcast = _noting


def traffic(run, rank=0):
    return json.loads(Path(f"{run.path}.{rank}.json").read_text())


class Signed(Pictures):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "reader": os.getpid()}


class Witness(ConvNet):
    """Its scores have the processes that read the set."""

    def statistics(self, batch):
        readers = batch["reader"].tolist() if "reader" in batch else []
        return {**super().statistics(batch), "readers": readers}

    def scores(self, totals):
        sums = {name: total for name, total in totals.items() if name != "readers"}
        return {**super().scores(sums), "readers": sorted(set(totals["readers"]))}


class Readers(hvdtrain.Hook):
    """Writes each evaluation's readers. After evaluation number `kills`, rank 0 kills the first."""

    def __init__(self, kills=0):
        self.kills, self.found = kills, []

    def on_evaluation(self, run, scores):
        readers = sorted({pid for key in scores if "readers" in key for pid in scores[key]})
        self.found.append(readers)
        if run.folder:
            (run.folder / "readers.json").write_text(json.dumps(self.found))
            if len(self.found) == self.kills:
                (worker := psutil.Process(readers[0])).kill()
                worker.wait(10)


class Levels:
    """A set that a hook changes, as a curriculum would."""

    opened: ClassVar = []

    def __init__(self):
        self.level = 0.0
        self.opened.append(self)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.full((50,), self.level)


class RaiseLevel(hvdtrain.Hook):
    def on_step(self, run, metrics):
        Levels.opened[-1].level = float(run.step)
