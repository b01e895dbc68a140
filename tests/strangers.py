"""Models that pass on a CPU and could fail on a GPU, and hooks that watch the device."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from toys import RANK, ConvNet, Pictures, Sentences

import hvdtrain
from hvdtrain.activity import activity
from hvdtrain.distributed.launcher import detect


class Reviews(Sentences):
    """Batches with lengths, and with an expanded tensor, which torch cannot pin."""

    def collate(self, ids):
        tokens, lengths = super().collate(ids)["tokens"], [self.sizes[index] for index in ids]
        places = torch.arange(tokens.shape[1]).expand_as(tokens)
        text = {"tokens": tokens, "lengths": torch.tensor(lengths), "places": places}
        return text, tokens[:, 0] % 2


class Packing(hvdtrain.Task):
    """Logs the sizes in bytes of the values that its GRU gives, and of its logits."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(20, 8)
        self.mix, self.gru, self.output = nn.Linear(8, 8), nn.GRU(8, 8), nn.Linear(8, 2)

    def loss(self, batch):
        text, labels = batch
        x = self.mix(self.words(text["tokens"]) + self.places(text["places"]))
        last = self.gru(pack_padded_sequence(x, text["lengths"], True, enforce_sorted=False))[1][0]
        logits = self.output(last)
        self.log("gru_bytes", last.element_size(), 1)
        self.log("logit_bytes", logits.element_size(), 1)
        self.log("tf32", torch.backends.cuda.matmul.allow_tf32, 1)
        return functional.cross_entropy(logits.float(), labels, reduction="sum"), len(labels)


class Recurrent(hvdtrain.Task):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(20, 8), nn.LSTM(8, 8)

    def loss(self, batch):
        return self.lstm(self.words(batch["tokens"]))[0].float().square().sum(), len(batch["ids"])


class Mislabelled(Pictures):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "label": 3 if index == 41 else index % 3}


class Forgetful(ConvNet):
    def forward(self, image):
        return super().forward(image) * torch.ones(3)


class Tally(hvdtrain.Hook):
    """Keeps one tensor on the device and one on the host."""

    def __init__(self):
        self.state = {}

    def on_step(self, run, metrics):
        bias = run.task.layers[-1].bias.detach()
        self.state["biases"] = self.state.get("biases", 0) + bias
        self.state["steps"] = self.state.get("steps", 0) + torch.ones(2)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Waits(hvdtrain.Hook):
    """Writes the files whose lines waited for the device in each step, to waits.json."""

    def on_start(self, run):
        self.steps = {}
        if standin := sys.modules.get("standin.device"):
            self.seen = standin.waits
        else:
            self.seen = []
            warnings.filterwarnings("always", "called a synchronizing CUDA operation")
            warnings.showwarning = lambda text, _, file, line, *__: self.seen.append((text, file))
            torch.cuda.set_sync_debug_mode("warn")
        self.start = len(self.seen)

    def on_step(self, run, metrics):
        self.steps[run.step] = [wait[1] for wait in self.seen[self.start :]]
        self.start = len(self.seen)

    def on_end(self, run, summary):
        if run.folder:
            (run.folder / "waits.json").write_text(json.dumps(self.steps))


def waits_in_step(folder, step):
    """Return the names of the files that waited, apart from a Hugging Face model's own."""
    files = json.loads((folder / "waits.json").read_text())[str(step)]
    return [Path(file).name for file in files if "/transformers/" not in file]


class Ailing(ConvNet):
    """On the stand-in, rank 1's NCCL warns in step 2, and in step 3 its GPU stalls or it dies."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def loss(self, batch):
        from standin import device, nccl

        if (RANK, activity.step) == (1, 2):
            nccl.log("NCCL WARN NET/IB : Got completion with error 12")
            time.sleep(1.5)
        if (RANK, activity.step) == (1, 3):
            device.stalled = True
            if self.fault == "dies":
                os.abort()
        return super().loss(batch)


class Late(ConvNet):
    """On the stand-in, the last kernel of step 3 asserts on the last rank."""

    def loss(self, batch):
        from standin import device

        if activity.step == 3 and detect().size - 1 == RANK:
            self.layers[0].weight.register_hook(lambda _: device.fire_assert("late"))
        return super().loss(batch)


class Collectives(ConvNet):
    """Prints the sizes that NCCL has summed before the model is built."""

    def __init__(self):
        super().__init__()
        sizes = [size for _, size in sys.modules["standin.nccl"].collectives]
        print(f"summed {json.dumps(sizes)}", flush=True)


class OwnGpt(hvdtrain.Task):
    """Loads a transformers model by itself."""

    def __init__(self, name):
        import transformers

        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name)

    def loss(self, batch):
        return self.model(**batch).loss * len(batch["labels"]), len(batch["labels"])
