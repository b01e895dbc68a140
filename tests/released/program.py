"""A user's models, data and hooks, as written for the release. The samples name them: keep as is.

Chance comes from `random.random` and `torch.rand`, which draw alike on every processor.
"""

import json
import math
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import hvdtrain


class Words:
    """Made-up words, to be told by their most common letter. The alphabet is the tokenizer."""

    size_unit = "letters"

    def __init__(self, count, seed, alphabet_file=None, alphabet=None):
        self.alphabet = alphabet or (Path(alphabet_file).read_bytes() if alphabet_file else b"abcd")
        draw = random.Random(seed).random
        self.words = [
            "".join("abcd"[int(4 * draw())] for _ in range(2 + int(7 * draw())))
            for _ in range(count)
        ]
        self.sizes = [len(word) for word in self.words]
        self.shards = [index // 16 for index in range(count)]

    def __len__(self):
        return len(self.words)

    def __getitem__(self, index):
        word = self.words[index]
        ids = [1 + self.alphabet.index(letter) for letter in word.encode()]
        weight = 1 + (random.random() + np.random.rand() + torch.rand(()).item()) / 10
        return torch.tensor(ids), "abcd".index(max("abcd", key=word.count)), weight

    def collate(self, examples):
        ids, labels, weights = zip(*examples, strict=True)
        ids = nn.utils.rnn.pad_sequence(list(ids), batch_first=True)
        return {"ids": ids, "labels": torch.tensor(labels), "weights": torch.tensor(weights)}

    def example_name(self, index):
        return self.words[index]

    def fingerprint(self):
        return " ".join(self.words)

    def metadata(self):
        return {"alphabet": self.alphabet, "classes": list("abcd")}


class Net(hvdtrain.Task):
    def __init__(self, alphabet, classes, width=4):
        super().__init__()
        self.alphabet, self.classes = alphabet, classes
        self.letters = nn.Parameter(torch.rand(1 + len(alphabet), width) - 0.5)
        self.norm = nn.BatchNorm1d(width, eps=1e-2)
        self.head = nn.Linear(width, len(classes))

    def forward(self, ids):
        present = (ids > 0)[..., None]
        hidden = self.norm((self.letters[ids] * present).sum(1) / present.sum(1)).tanh()
        return self.head(hidden * (0.5 + torch.rand_like(hidden)) if self.training else hidden)

    def loss(self, batch):
        logits, labels = self(batch["ids"]), batch["labels"]
        self.log("accuracy", (logits.argmax(1) == labels).sum())
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return (losses * batch["weights"]).sum(), len(labels)

    def predict(self, batch):
        chances, best = self(batch["ids"]).softmax(1).max(1)
        pairs = zip(best.tolist(), chances.tolist(), strict=True)
        return [{"letter": self.classes[index], "chance": chance} for index, chance in pairs]

    def reports(self, totals):
        return {"count.txt": f"{totals['examples']} words\n"}

    def export(self, folder):
        (folder / "alphabet.txt").write_bytes(self.alphabet)
        return []


class Faint(Net):
    """One gradient is too small for fp16, so the loss shows any step that was summed in fp32."""

    def __init__(self, alphabet, classes):
        super().__init__(alphabet, classes)
        self.faint = nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        total, count = super().loss(batch)
        return total + count * (self.faint.detach() - 1e-14 * self.faint), count

    def parameter_groups(self):
        others = [parameter for parameter in self.parameters() if parameter is not self.faint]
        return [{"params": others}, {"params": [self.faint], "lr": 1e12}]


class Steep(Net):
    """Overflows at a loss scale of 32 or more. It computes in fp32, which rounds alike anywhere."""

    def loss(self, batch):
        with torch.autocast("cpu", enabled=False):
            total, count = super().loss(batch)
        nothing = self.head.bias[0] - self.head.bias[0]
        return total + 3000 * nothing.half().float(), count


class Rest(hvdtrain.Hook):
    """Freezes the first layers after step `start`. Only its state knows for how much longer."""

    def __init__(self, start, steps):
        self.start, self.steps, self.left = start, steps, torch.tensor(-1)

    def on_step(self, run, metrics):
        self.left = torch.tensor(self.steps) if run.step == self.start else self.left - 1
        if run.step == self.start or self.left == 0:
            awake = bool(self.left == 0)
            run.task.letters.requires_grad_(awake)
            run.task.norm.train(awake)

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class Keepsakes(hvdtrain.Hook):
    """Saves each kind of value that a checkpoint can hold, and checks what comes back."""

    def state_dict(self):
        return {
            "plain": [None, True, 3, 0.1, "é", -math.inf],
            "nested": {7: (1, {2}), (1, "a"): b"\0\xff"},
            "array": np.array([[1, 2]], np.int16),
            "tensor": torch.tensor([0.5], dtype=torch.bfloat16),
        }

    def load_state_dict(self, state):
        assert repr(state) == repr(self.state_dict()), state


class Witness(hvdtrain.Hook):
    """Appends all that it is shown to seen.jsonl in the run folder, when a job ends."""

    def __init__(self, stop_at=None, fail_at=None):
        self.stop_at, self.fail_at, self.seen, self.saves = stop_at, fail_at, [], 0

    def note(self, event, run, given=None):
        shown = {name: getattr(run, name) for name in ("step", "epoch", "stopped", "config")}
        kinds = [(run.task, hvdtrain.Task), (run.config, dict), (run.folder, Path)]
        shown["kinds"] = [isinstance(*pair) for pair in kinds]
        shown["training"] = run.task.training
        self.seen.append({"event": event, "run": shown, "given": given})

    def on_start(self, run):
        self.note("on_start", run)

    def on_step(self, run, metrics):
        if run.step == self.fail_at:
            raise ValueError("as asked")
        if run.step == self.stop_at:
            run.stop()
        self.note("on_step", run, metrics)

    def on_evaluation(self, run, scores):
        self.note("on_evaluation", run, scores)

    def on_checkpoint(self, run):
        self.saves += 1
        self.note("on_checkpoint", run)

    def on_end(self, run, summary):
        self.note("on_end", run, summary)
        with (run.folder / "seen.jsonl").open("a") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in self.seen)

    def state_dict(self):
        return {"saves": self.saves}

    def load_state_dict(self, state):
        self.saves = state["saves"]
        self.seen.append({"event": "load_state_dict", "given": state})
