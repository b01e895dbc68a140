"""Small models and datasets, written as a user would write them."""

import ctypes
import json
import os
import random
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional

import hvdtrain
from hvdtrain.activity import activity
from hvdtrain.cli import main
from hvdtrain.data.plan import epochs
from hvdtrain.distributed.placement import Placement

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("HOROVOD_RANK", 0)))


def is_in_a_step():
    """As opposed to the trials before a job's first, and after its last."""
    return activity.step > 0 and activity.phase != "testing the weights"


def note(folder, ids):
    if folder and is_in_a_step():
        Path(folder).mkdir(exist_ok=True)
        with open(f"{folder}/{os.getpid()}.jsonl", "a") as file:
            print(json.dumps({"step": activity.step, "rank": RANK, "ids": ids}), file=file)


class Pictures:
    """Noisy pictures of three classes, augmented from all three random generators."""

    def __init__(self, count=96, augment=True, broken=(), poisoned=(), delay=0.0):
        generator = torch.Generator().manual_seed(count)
        self.labels = torch.arange(count) % 3
        noise = torch.randn(count, 2, 6, 6, generator=generator)
        self.images = noise + self.labels.view(-1, 1, 1, 1)
        self.images[list(poisoned)] = torch.nan
        self.augment, self.broken, self.delay = augment, broken, delay

    def __len__(self):
        return len(self.labels)

    def example_name(self, index):
        return f"picture-{index}.png"

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("truncated file")
        if self.delay:
            time.sleep(self.delay)
        image = self.images[index]
        if self.augment:
            image = image + 0.1 * torch.randn_like(image) + 0.1 * np.random.rand()
            image = image.flip(-1) if random.random() < 0.5 else image
        return {"id": index, "image": image, "label": self.labels[index]}


def split_pictures(part):
    """Split with the global generator, as a ported script would."""
    return torch.utils.data.random_split(Pictures(augment=False), [0.75, 0.25])[part]


class ConvNet(hvdtrain.Task):
    """BatchNorm, dropout, and channels-last weights."""

    def __init__(self, trace=None, dropout=0.2, gain=1.0):
        super().__init__()
        self.trace, self.gain = trace, gain
        self.layers = nn.Sequential(
            nn.Conv2d(2, 8, 3),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Flatten(),
            nn.Linear(128, 3),
        ).to(memory_format=torch.channels_last)

    def forward(self, image):
        return self.layers(image)

    def loss(self, batch):
        if self.training and self.trace:
            note(self.trace, batch["id"].tolist())
        loss = functional.cross_entropy(self(batch["image"]), batch["label"], reduction="sum")
        return self.gain * loss, len(batch["label"])

    def statistics(self, batch):
        right = self(batch["image"]).argmax(1) == batch["label"]
        return {**super().statistics(batch), "accuracy": right.sum(), "id": batch["id"].sum()}


class Layouts(ConvNet):
    """Kernels whose shapes fit either memory format. Dropout's mask shows each output's format."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict(
            {
                "grey": nn.Conv2d(1, 4, 3).to(memory_format=torch.channels_last),
                "pointwise": nn.Conv2d(4, 4, 1).to(memory_format=torch.channels_last),
                "plain": nn.Conv2d(4, 4, 1),
                "volume": nn.Conv3d(4, 4, (1, 3, 3)).to(memory_format=torch.channels_last_3d),
                "out": nn.Linear(16, 3),
            }
        )

    def forward(self, image):
        x = image[:, :1]
        for name in ("grey", "pointwise", "plain", "volume"):
            x = self.layers[name](x.unsqueeze(2) if name == "volume" else x)
            x = functional.dropout(x, 0.3, self.training).contiguous()
        return self.layers["out"](x.flatten(1))


class Sentences:
    """Token rows of unequal length, with scalar and string fields."""

    def __init__(self, count=50):
        generator = np.random.default_rng(count)
        self.rows = [generator.integers(1, 20, generator.integers(2, 16)) for _ in range(count)]
        self.sizes = [len(row) for row in self.rows]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index

    def collate(self, ids):
        rows = [torch.from_numpy(self.rows[index]) for index in ids]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"ids": ids, "tokens": tokens, "language": "toy", "temperature": 2.0}


class LanguageModel(hvdtrain.Task):
    """Tied, frozen, unused, rarely used and sparse weights, and a bool buffer."""

    def __init__(self, trace=None):
        super().__init__()
        self.trace = trace
        generator = torch.Generator().manual_seed(1)
        self.embedding, self.output = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.output.weight = self.embedding.weight
        self.sparse = nn.Embedding(20, 8, sparse=True)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.unused, self.rare = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("allowed", torch.arange(20) > 0)
        for parameter in self.parameters():
            parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)

    def loss(self, batch):
        assert batch["language"] == "toy"
        note(self.trace, batch["ids"])
        inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
        hidden = torch.tanh(self.frozen(self.embedding(inputs) + self.sparse(inputs)))
        if 7 in batch["ids"]:
            hidden = self.rare(hidden)
        logits = self.output(hidden).masked_fill(~self.allowed, -30) / batch["temperature"]
        rows = logits.flatten(0, 1)
        loss = functional.cross_entropy(rows, targets.flatten(), ignore_index=0, reduction="sum")
        return loss, (targets > 0).sum()


class Stateful(ConvNet):
    """Buffers of every kind that the forward pass changes, in place or by assignment."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("flag", torch.tensor(False))
        self.register_buffer("last_id", torch.tensor(0))
        self.register_buffer("level", torch.tensor(0.0))
        self.register_buffer("mask", torch.tensor([-torch.inf, 0.0]))
        self.register_buffer("table", torch.zeros(70_000))
        self.register_buffer("constant", torch.ones(70_000, dtype=torch.bool))

    def loss(self, batch):
        self.calls = self.calls + 1
        self.flag.logical_not_()
        self.last_id.copy_(batch["id"][0])
        self.level += 3
        self.table.data[batch["id"]] += 1
        return super().loss(batch)


class Drifting(ConvNet):
    """Changes a weight behind the optimizer's back, on one rank."""

    def loss(self, batch):
        self.layers[0].bias.data += 1e-3 * (RANK == 2 and is_in_a_step())
        return super().loss(batch)


class Reentrant(ConvNet):
    """Uses one layer in two reentrant checkpoints, so that its gradient arrives twice."""

    def __init__(self):
        super().__init__()
        self.twice = nn.Linear(3, 3)

    def forward(self, image):
        hidden = self.layers(image)
        for _ in range(2):
            hidden = torch.utils.checkpoint.checkpoint(self.twice, hidden, use_reentrant=True)
        return hidden


class Faulty(ConvNet):
    """Misbehaves as $TOY_FAULTS says: KIND:RANK:STEP, comma-separated.

    With $TOY_ONCE, a file's name, each fault happens only until that file exists.
    """

    def loss(self, batch):
        for fault in filter(None, os.environ.get("TOY_FAULTS", "").split(",")):
            kind, rank, step = fault.split(":")
            if rank in (str(RANK), "all") and int(step) == activity.step and first_time():
                misbehave(kind)
        time.sleep(float(os.environ.get("TOY_PACE", 0)))
        return super().loss(batch)


class Dawdling(ConvNet):
    """Says which phase it is in, and is slow enough for a signal to arrive there."""

    def loss(self, batch):
        if activity.step > 1:
            print("in a step" if self.training else "in an evaluation", flush=True)
            time.sleep(0.1)
        return super().loss(batch)


def first_time():
    if not (marker := os.environ.get("TOY_ONCE")):
        return True
    seen = Path(marker).exists()
    Path(marker).touch()
    return not seen


def misbehave(kind):
    if kind == "raise":
        raise ValueError("the toy broke")
    if kind == "exit":
        raise SystemExit(0)
    if kind == "kill":
        os.kill(os.getpid(), 9)
    if kind == "memory":
        torch.empty(2**50)
    if kind == "gil":
        ctypes.PyDLL(None).sleep(1000)
    time.sleep(1000)  # the line it is stuck on


class Greedy(LanguageModel):
    """Runs out of memory on the longest rows alone."""

    def loss(self, batch):
        if batch["tokens"].shape[1] >= 15:
            torch.empty(2**50)
        return super().loss(batch)


class Prepared(Pictures):
    """Needs a file that takes a while to make."""

    def __init__(self, path, seconds=0.0):
        super().__init__()
        self.file, self.seconds = Path(path, "prepared"), seconds

    def prepare(self):
        time.sleep(self.seconds)
        with self.file.open("a") as file:
            print(socket.gethostname(), file=file)

    def __len__(self):
        assert self.file.exists()
        return super().__len__()


class Wide(hvdtrain.Task):
    """Many weights and little work, so that a step is all communication."""

    def __init__(self, megabytes=24):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(250_000) for _ in range(megabytes))

    def loss(self, batch):
        return sum(part.sum() for part in self.parts) * batch["image"].mean(), len(batch["id"])


class LinkCounter(hvdtrain.Hook):
    """Writes to FILE.RANK how many bytes its host had sent after each step."""

    def __init__(self, file):
        self.file, self.sent = Path(f"{file}.{RANK}"), []

    def on_step(self, run, metrics):
        self.sent.append(psutil.net_io_counters(pernic=True)["eth0"].bytes_sent)

    def on_end(self, run, summary):
        self.file.write_text(json.dumps(self.sent))


class Echo(ConvNet):
    def __init__(self, text):
        super().__init__()


class Chatty(ConvNet):
    """Logs extra values, with the loss's count and with one of its own."""

    def loss(self, batch):
        self.log("mean_id", batch["id"].sum())
        self.log(
            "mean_even_id", batch["id"][batch["id"] % 2 == 0].sum(), (batch["id"] % 2 == 0).sum()
        )
        return super().loss(batch)


class Averaging(ConvNet):
    def loss(self, batch):
        return functional.cross_entropy(self(batch["image"]), batch["label"]), len(batch["label"])


class Recomputing(ConvNet):
    def forward(self, image):
        convolved = self.layers[:3](image)
        return torch.utils.checkpoint.checkpoint(self.layers[3:], convolved, use_reentrant=False)


class SlowInTheMiddle(ConvNet):
    def forward(self, image):
        hidden = self.layers[:-1](image)
        if hidden.requires_grad:
            hidden.register_hook(self.rest)
        return self.layers[-1](hidden)

    def rest(self, _):
        time.sleep(0.1)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 1


class Thaw(hvdtrain.Hook):
    """Keeps the first layer frozen for some steps, and shrinks a weight by what it has seen."""

    def __init__(self, after):
        self.after, self.total, self.evaluations = after, 0.0, 0

    def on_start(self, run):
        run.task.layers[0].requires_grad_(False)

    def on_step(self, run, metrics):
        self.total += metrics["loss"] + random.random()
        if run.step == self.after:
            run.task.layers[0].requires_grad_(True)

    def on_evaluation(self, run, scores):
        self.evaluations += 1
        run.task.layers[-1].bias.data *= 1 - 1 / (self.total + self.evaluations)

    def on_end(self, run, summary):
        if run.folder:
            (run.folder / "hook.json").write_text(json.dumps(self.state_dict()))

    def state_dict(self):
        return {"total": self.total, "evaluations": self.evaluations}

    def load_state_dict(self, state):
        vars(self).update(state)


class Freeze(hvdtrain.Hook):
    def on_step(self, run, metrics):
        run.task.layers[0].requires_grad_(False)


class StopAtSave(hvdtrain.Hook):
    def on_checkpoint(self, run):
        if run.folder:
            run.stop()


class Misspelt(hvdtrain.Hook):
    def on_evalution(self, run, scores):
        pass


class Lagging(ConvNet):
    """Slow on rank 1."""

    def loss(self, batch):
        time.sleep(0.03 if RANK == 1 else 0.005)
        return super().loss(batch)


class Points:
    """Normal points in 50 dimensions, with a deviation of 2 about a mean of length 2."""

    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        return 2 * torch.randn(50) + 2 / 50**0.5


class Centre(hvdtrain.Task):
    """At zero, an example's gradient is minus its point. A `surge` multiplies step 3's."""

    def __init__(self, surge=1.0):
        super().__init__()
        self.centre, self.surge = nn.Parameter(torch.zeros(50)), surge

    def loss(self, batch):
        gain = self.surge if activity.step == 3 else 1
        return gain * (batch - self.centre).square().sum() / 2, len(batch)


class Diary(hvdtrain.Writer):
    """Writes its calls to a file, unless it is told to fail in some way."""

    def __init__(self, file, fault=None):
        self.file, self.fault = Path(file), fault

    def open(self, folder, run_id, config):
        self.calls = [config["train"]["max_steps"]]

    def write(self, step, values):
        if self.fault:
            misbehave(self.fault)
        self.calls.append([step, values["train/loss"]])

    def close(self, status):
        self.file.write_text(json.dumps([*self.calls, status]))


class Precise(ConvNet):
    """Logs the precision in which its last layer has computed."""

    def forward(self, image):
        logits = super().forward(image)
        self.log("epsilon", torch.finfo(logits.dtype).eps, 1)
        return logits


class PrintBias(hvdtrain.Hook):
    def on_end(self, run, summary):
        sys.stdout.write(f"{run.task.layers[0].bias.tolist()}\n")


def main_on_unlike_hardware(arguments):
    with mock.patch.object(Placement, "hardware", property(lambda self: f"GPU {id(self)}")):
        return main(arguments)


def main_with_another_shuffle_on_rank_1(arguments):
    """As another numpy might give."""
    with mock.patch.object(epochs, "derive", lambda *_: int(RANK == 1)):
        return main(arguments)
