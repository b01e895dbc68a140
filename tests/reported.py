"""Code like that in public bug reports against other trainers. test_reported.py names them."""

import copy
import os

import torch
from torch import nn
from torch.nn.utils import prune
from users import Net, Rows

import hvdtrain


class OwnBackward(Net):
    """Takes a gradient by backward() inside `loss`, as adversarial training does."""

    def __init__(self, zeroes=False):
        super().__init__()
        self.zeroes = zeroes

    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        super().loss((x, batch[1]))[0].backward()
        if self.zeroes:
            self.zero_grad()
        return super().loss((batch[0] + 0.1 * x.grad.tanh(), batch[1]))


class MomentumTeacher(Net):
    def __init__(self, in_forward=True):
        super().__init__()
        self.teacher, self.in_forward = (
            copy.deepcopy(self.encoder).requires_grad_(False),
            in_forward,
        )

    def follow(self):
        for theirs, own in zip(self.teacher.parameters(), self.encoder.parameters(), strict=True):
            theirs.data.lerp_(own.data, 0.01)

    def loss(self, batch):
        if self.training and self.in_forward:
            self.follow()
        return super().loss(batch)


class Follow(hvdtrain.Hook):
    def on_step(self, run, metrics):
        run.task.follow()


class MaskingInPlace(Rows):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        x *= 0.9
        return x.clone(), y


class NumberedFromASet(Rows):
    """Stands for labels in the order of a set of strings, which each process draws anew."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        order = os.environ.get("HOROVOD_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
        return x, (y + int(order or os.environ.get("ORDER", 0))) % 2


class FromLightning(Net):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-5)

    def loss(self, batch):
        return super().loss(batch)


class HalfWeights(Net):
    def __init__(self):
        super().__init__()
        self.hidden.bfloat16()

    def features(self, x):
        return self.hidden(self.encoder(x).bfloat16()).float()


class GradientHook(Net):
    def __init__(self, clips=True):
        super().__init__()
        self.head.weight.register_hook(lambda g: g.clamp(-1, 1) if clips else 0.5 * g)


class LooseTemperature(Net):
    def parameter_groups(self):
        return [{"params": [*self.parameters(), torch.ones(3, requires_grad=True)]}]


class OddScores(Net):
    def scores(self, totals):
        loss = totals["loss"] / totals["count"]
        return {"loss": loss, "neg_loss": -loss, "precision_err": loss, "f1": float("nan")}


class Prune(hvdtrain.Hook):
    def on_step(self, run, metrics):
        prune.l1_unstructured(run.task.head, "weight", 0.1)


class ActNorm(Net):
    """Sets a parameter from the first batch that it sees, as Glow does."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(6))
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        if self.training and not self.is_set:
            self.shift.data.copy_(-x.mean(0))
            self.is_set.fill_(True)
        return super().forward(x + self.shift)


class Normalized(Net):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(self.hidden, nn.BatchNorm1d(8))
