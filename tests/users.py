"""Tasks, datasets, hooks and optimizers with the habits, and the mistakes, of users' own code."""

import collections
import resource
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, Subset
from toys import Sentences

import hvdtrain
from hvdtrain.activity import activity

VAL = "data.val={_target_:users.Rows,count:20}"
_ALIVE = weakref.WeakSet()


class Rows:
    """Points with a label of 0 or 1. Sets of one `count` are equal."""

    def __init__(self, count=48, broken=None, first=0):
        generator = torch.Generator().manual_seed(count)
        self.x = torch.randn(count, 6, generator=generator)
        self.y = (self.x.sum(1) + torch.randn(count, generator=generator) > 0).long()
        self.broken, self.first = broken, first

    def __len__(self):
        return len(self.x) - self.first

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("truncated")
        return self.x[self.first + index], self.y[self.first + index]


class Net(hvdtrain.Task):
    """It starts with the same weights wherever it is built."""

    def __init__(self, note=0, bias=True):
        super().__init__()
        self.encoder, self.hidden = nn.Linear(6, 33, bias), nn.Linear(33, 8, bias)
        self.head, generator = nn.Linear(8, 2, bias), torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)

    def features(self, x):
        return self.hidden(self.encoder(x).tanh()).tanh()

    def forward(self, x):
        return self.head(self.features(x))

    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1], reduction="sum"), len(batch[1])


class Solitary(Net):
    """As if the memory held only one of it."""

    def __init__(self):
        assert not _ALIVE, "an earlier model still holds its memory"
        super().__init__()
        _ALIVE.add(self.head.weight)


def plain_steps(model, steps, size=12):
    """Yield for each step a closure that takes the gradient of the next `size` of `Rows`."""
    data = Rows()
    for step in range(steps):
        rows = slice(start := step * size % len(data), start + size)

        def closure(rows=rows):
            model.zero_grad()
            loss = functional.cross_entropy(model(data.x[rows]), data.y[rows])
            loss.backward()
            return loss

        yield closure


class Growing(torch.optim.Optimizer):
    """Keeps running values in its groups, under a key of its own, and beside its state."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "gain": 0.1})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + self.calls
        for group in self.param_groups:
            group["gain"] *= 1.2
            for parameter in group["params"]:
                parameter.sub_(
                    parameter.grad, alpha=group["lr"] * group["gain"] * self.state["total"]
                )

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


def wrapped(params, lr, kind):
    import schedulefree

    return getattr(schedulefree, kind)(torch.optim.SGD(params, lr))


class TwoRates(Net):
    def parameter_groups(self):
        body = [*self.encoder.parameters(), *self.hidden.parameters()]
        return [
            {"params": body, "lr": 0.001},
            {"params": self.head.parameters(), "lr": 0.5, "name": "head"},
        ]


class OwnScheduler(hvdtrain.Hook):
    def on_start(self, run):
        self.scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 1)

    def on_step(self, run, metrics):
        self.scheduler.step()


class LessMomentum(hvdtrain.Hook):
    def on_step(self, run, metrics):
        if run.step == 2:
            run.optimizer.param_groups[0]["momentum"] = 0.1


class Preferring(Net):
    """DPO's loss against a frozen copy, which alone has dropout and BatchNorm."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(nn.BatchNorm1d(6, eps=1e-12), nn.Dropout(0.5), Net())
        self.teacher.requires_grad_(False).eval()

    def loss(self, batch):
        margin = (self(batch[0]) - self.teacher(batch[0])).diff(dim=1)
        return -functional.logsigmoid(margin).sum(), len(margin)


class Scored(Net):
    def __init__(self):
        import torchmetrics

        super().__init__()
        self.auroc = torchmetrics.AUROC("binary")
        counted = [torchmetrics.Accuracy("binary"), torchmetrics.F1Score("binary")]
        self.others = torchmetrics.MetricCollection([*counted, torchmetrics.PearsonCorrCoef()])

    def loss(self, batch):
        chance = self(batch[0]).softmax(1)[:, 1].detach()
        self.auroc.update(chance, batch[1])  # in training too
        self.others.update(chance, batch[1].float())
        return super().loss(batch)

    def scores(self, totals):
        return {**super().scores(totals), "auroc": self.auroc.compute(), **self.others.compute()}


class Listing(Net):
    """Its score needs both classes, which a sample may lack."""

    def statistics(self, batch):
        chances = self(batch[0]).softmax(1)[:, 1]
        return {"chances": chances.tolist(), "labels": batch[1].tolist()}

    def scores(self, totals):
        from sklearn.metrics import roc_auc_score

        if len(set(totals["labels"])) < 2:
            raise ValueError("Only one class is present.")
        return {"auc": roc_auc_score(totals["labels"], totals["chances"])}


class MeanLoss(Net):
    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1]), len(batch[1])


class MeanLogged(Net):
    def loss(self, batch):
        self.log("acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())
        return super().loss(batch)


class PerExample(Net):
    def statistics(self, batch):
        return {**super().statistics(batch), "chances": self(batch[0]).softmax(1)[:, 1]}

    def scores(self, totals):
        return {"loss": totals["loss"] / totals["count"]}


class Gathering(Net):
    def features(self, x):
        features = super().features(x)
        if torch.distributed.is_initialized():
            features = torch.cat(torch.distributed.nn.all_gather(features))
        return features


class GatheringByHorovod(Net):
    def features(self, x):
        from horovod.torch import allgather

        features = super().features(x)
        return features + allgather(features).mean()


class Synchronized(Net):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(self.hidden, nn.SyncBatchNorm(8))


class Keeping(Net):
    """Keeps a buffer of one kind, and changes it in training."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        starts = {
            "complex": torch.zeros(6, dtype=torch.complex64),
            "expanded": torch.ones(6).expand(3, 6),
            "sparse": torch.eye(6).to_sparse(),
            "late": None,
            "unset": None,
            "lazy": nn.UninitializedBuffer(),
            "double complex": torch.zeros(6, dtype=torch.complex128),
        }
        if kind != "unregistered":
            self.register_buffer("kept", starts.get(kind, torch.zeros(64, 6)))
        self.register_buffer("end", torch.tensor(0))

    def forward(self, x):
        if self.training and self.kind == "ring":
            self.kept[(self.end + torch.arange(len(x))) % 64] = x
            self.end += len(x)
        if self.training and self.kind == "queue":
            self.kept = torch.cat([x, self.kept])[:64]
        if self.training and self.kind == "total":
            self.kept += x.sum(0)
        if self.training and self.kind == "average":
            self.kept.lerp_(x.mean(0).expand(64, 6), 0.01)
        if self.training and self.kind == "complex":
            self.kept = 0.5 * self.kept + 0.5j * x.mean(0)
        if self.training and self.kind == "unset":
            self.kept = x.mean(0)
        if self.kind in ("late", "unregistered") and getattr(self, "kept", None) is None:
            self.register_buffer("kept", torch.ones(6))
        return super().forward(x)


class Filtered(Net):
    def __init__(self, note=0):
        super().__init__()
        self.encoder.requires_grad_(False)

    def parameter_groups(self):
        return [{"params": [p for p in self.parameters() if p.requires_grad]}]


class HeadOnly(Filtered):
    def parameter_groups(self):
        return [{"params": [*self.hidden.parameters(), *self.head.parameters()]}]


class Freezable(Net):
    def __init__(self, note=0, freeze_head=False):
        super().__init__()
        self.head.requires_grad_(not freeze_head)


class Thaw(hvdtrain.Hook):
    def on_start(self, run):
        run.task.encoder.requires_grad_(False)

    def on_step(self, run, metrics):
        if run.step == 2:
            run.task.encoder.requires_grad_(True)


class NewHead(hvdtrain.Hook):
    def on_start(self, run):
        run.task.head = nn.Linear(8, 2)


class Sampling(hvdtrain.Hook):
    def on_step(self, run, metrics):
        run.task.eval()


class Fruitless(Net):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def loss(self, batch):
        loss, count = super().loss(batch)
        if self.kind == "rewrapped":
            return torch.tensor(loss.item(), requires_grad=True), count
        return {"detached": (loss.detach(), count), "uncounted": (loss, 0)}[self.kind]


class SharedHandle(Rows):
    """Seeks one file, in effect, for an example and for its name."""

    def example_name(self, index):
        if threading.current_thread() is not threading.main_thread():
            self.x = self.x + torch.nan
        return f"record-{index}"

    def __getitem__(self, index):
        time.sleep(0.02 * bool(activity.step))
        return super().__getitem__(index)


class OpensLate(Rows):
    """Opens its file on first use, as is usual with HDF5, and cannot be pickled after that."""

    def example_name(self, index):
        return self[index] and f"record-{index}"

    def __getitem__(self, index):
        self.file = getattr(self, "file", None) or threading.Lock()
        return super().__getitem__(index)


class Physical(Net):
    """Its loss holds a gradient, as a force or a differential equation's residual does."""

    def __init__(self):
        super().__init__()
        self.head.bias.requires_grad_(False)

    def loss(self, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return slope.square().sum(), len(x)


class WithPath(Rows):
    def metadata(self):
        return {"root": Path("/data")}


class Remembering(hvdtrain.Hook):
    def __init__(self, kind, at_start=True):
        self.kind = getattr(collections, kind)
        self.seen = self.kind() if at_start else None

    def on_step(self, run, metrics):
        self.seen = self.kind()

    def state_dict(self):
        return {"seen": self.seen}


class Renormalizing(Net):
    def __init__(self):
        super().__init__()
        self.bias = nn.Embedding(2, 2, max_norm=0.1)

    def forward(self, x):
        return super().forward(x) + self.bias((x[:, 0] > 0).long())


class Clustering(Net):
    """Moves a parameter towards its inputs in the forward pass, as some codebooks do."""

    def forward(self, x):
        if self.training:
            self.encoder.weight.data.lerp_(x.mean(0).expand(33, 6), 0.1)
        return super().forward(x)


class Counting(Net):
    """Ramps its loss up by a count of its own calls."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def loss(self, batch):
        self.calls += self.training
        self.log("calls", self.calls, 1)
        return super().loss(batch)


class Padded:
    """Token rows that only its own `collate` can batch."""

    def __init__(self, count=24, pad=0):
        self.rows, self.pad = [torch.from_numpy(row) for row in Sentences(count).rows], pad
        self.sizes, self.epoch = [len(row) for row in self.rows], None

    def __len__(self):
        return len(self.rows)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.rows[index], self.epoch

    def collate(self, examples):
        rows, epochs = zip(*examples, strict=True)
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return functional.pad(tokens, (0, 1), value=self.pad), list(epochs)


def joined(pad=0):
    return ConcatDataset([Subset(Padded(), range(0, 24, 2)), Padded(12, pad)])


class Pooling(hvdtrain.Task):
    def __init__(self, masks=True):
        super().__init__()
        self.words, self.head, self.masks = nn.Embedding(20, 4), nn.Linear(4, 2), masks

    def loss(self, batch):
        tokens, epochs = batch
        real = (tokens > 0)[..., None] | (not self.masks)
        logits = self.head((self.words(tokens) * real).sum(1) / real.sum(1))
        self.log("epoch_of_data", sum(epoch or 0 for epoch in epochs))
        return functional.cross_entropy(logits, tokens[:, 0] % 2, reduction="sum"), len(tokens)


class WrongAxis(Net):
    def loss(self, batch):
        scores = self(batch[0]).log_softmax(0)
        return functional.nll_loss(scores, batch[1], reduction="sum"), len(scores)


class Unused(Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(8, 8)


class Listed(Net):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(8, 8)]

    def features(self, x):
        return self.blocks[0](super().features(x))


class Ungrouped(Net):
    def parameter_groups(self):
        return [{"params": self.head.parameters()}]


class Unseeded(Rows):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.default_rng().normal(), y


class OwnGenerator(Net):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return super().forward(x + self.training * torch.randn(x.shape, generator=self.generator))


class SavedGenerator(OwnGenerator):
    """It resumes rightly, but the noise of a microbatch depends on those before it."""

    def get_extra_state(self):
        return self.generator.get_state().tolist()

    def set_extra_state(self, state):
        self.generator.set_state(torch.tensor(state, dtype=torch.uint8))


class Noisy(Net):
    """A right loss with heavy-tailed noise, in evaluation too, as a diffusion model's has."""

    def __init__(self, mean=False):
        super().__init__()
        self.mean = mean

    def loss(self, batch):
        noise = torch.randn(len(batch[0]), 2) * torch.rand(len(batch[0]), 1).add(0.05).reciprocal()
        errors = (self(batch[0]) - noise).square()
        return errors.mean() if self.mean else errors.sum(), len(errors)


class Hungry(Net):
    """Needs 100 MB an example, and more from step `grows_at`. The process gets `spare_mb` more."""

    def __init__(self, spare_mb=None, grows_at=None):
        super().__init__()
        self.spare_mb, self.grows_at = spare_mb, grows_at

    def forward(self, x):
        if self.spare_mb and resource.getrlimit(resource.RLIMIT_DATA)[0] < 0:
            limit = psutil.Process().memory_info().data + self.spare_mb * 10**6
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
        growth = 2 if self.grows_at and activity.step >= self.grows_at else 1
        scratch = torch.empty(len(x), growth * 10**8, dtype=torch.uint8)
        logits = super().forward(x)
        del scratch
        return logits


class Small(Net):
    """Runs out of memory on more than `most` examples, and logs how many it had."""

    def __init__(self, most=99):
        super().__init__()
        self.most = most

    def loss(self, batch):
        if len(batch[0]) > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.log("piece", len(batch[0]), 1)
        return super().loss(batch)
