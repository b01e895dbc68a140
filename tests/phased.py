"""Tasks with several losses, or with one over the whole step."""

import copy
import importlib
import random
import re

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from toys import is_in_a_step

import hvdtrain
from hvdtrain.activity import activity


class Points:
    """Each has its own noise, so that a plain loop needs none of the engine's seeds."""

    def __init__(self, count=120, broken=(), poisoned=()):
        generator = torch.Generator().manual_seed(count)
        self.real = 1 + 0.5 * torch.randn(count, 4, generator=generator)
        self.noise = torch.randn(count, 4, generator=generator)
        self.share, self.broken = torch.rand(count, 1, generator=generator), broken
        self.real[list(poisoned)] = torch.nan

    def __len__(self):
        return len(self.real)

    def __getitem__(self, index):
        if isinstance(index, int) and index in self.broken:
            raise OSError("truncated file")
        fields = {"real": self.real, "noise": self.noise, "share": self.share}
        fields["id"] = torch.arange(len(self))
        return {name: values[index].clone() for name, values in fields.items()}


def network(outputs, dropout=0.0, norm=False):
    between = nn.BatchNorm1d(8) if norm else nn.Identity()
    layers = nn.Linear(4, 8), between, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, outputs)
    return nn.Sequential(*layers)


class Gan(hvdtrain.Task):
    """`faults` maps steps to what goes wrong in them."""

    def __init__(self, dropout=0.0, norm=False, faults=None):
        super().__init__()
        self.faults = {int(step): fault for step, fault in (faults or {}).items()}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            self.generator, self.critic = network(4, dropout, norm), network(1, dropout)
        # It cancels out of the critic's loss, and Adam would follow its gradient's rounding errors.
        self.critic[-1].bias = None

    def critic_loss(self, batch):
        # Not detached, and the batch is spoilt: neither may reach the next phase.
        real, fake = batch.pop("real"), self.generator(batch["noise"].mul_(2))
        between = batch["share"] * real + (1 - batch["share"]) * fake
        if not self.generator[0].weight.requires_grad:
            between.requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().sum()
        self.log("penalty", penalty)
        loss = (self.critic(fake) - self.critic(real)).sum() + 2 * penalty
        return self._faulty("critic", loss, len(real))

    def generator_loss(self, batch):
        loss = -self.critic(self.generator(2 * batch["noise"])).sum()
        return self._faulty("generator", loss, len(batch["real"]))

    def _faulty(self, name, loss, count):
        fault = self.faults.get(activity.step, self.faults.get(-1)) if is_in_a_step() else None
        if fault == f"{name} raises":
            raise ValueError("the toy broke")
        factor = {f"{name} nan": torch.nan, f"{name} flat": 0, f"{name} huge": 1e4}.get(fault, 1)
        return loss * factor, count * (fault != f"{name} empty")


class Habitual(Gan):
    """Habits of plain GAN loops."""

    def __init__(self, habit):
        super().__init__()
        self.habit = habit

    def critic_loss(self, batch):
        self.fake = self.generator(batch["noise"]).detach()
        if self.habit == "toggles" or (self.habit == "late toggles" and activity.step == 3):
            self.generator.requires_grad_(False)
        return (self.critic(self.fake) - self.critic(batch["real"])).sum(), len(self.fake)

    def generator_loss(self, batch):
        noise, first, rest = batch["noise"].requires_grad_(), self.generator[0], self.generator[1:]
        reentrant = self.habit == "reentrant"
        fake = rest(checkpoint(first, noise, use_reentrant=True) if reentrant else first(noise))
        fake = fake + self.fake if self.habit == "keeps" else fake
        return -self.critic(fake).sum(), len(fake)

    def slope_loss(self, batch):
        real = batch["real"].requires_grad_()
        (slope,) = torch.autograd.grad(self.generator(real).sum(), real, create_graph=True)
        return slope.square().sum(), len(real)


class Distilled(hvdtrain.Task):
    """A student that follows its moving average, and a probe that shares a layer with it."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            self.student, self.probe = network(4), nn.Linear(4, 4)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()

    def loss(self, batch):
        seen = self.student(batch["real"] + batch["noise"])
        return (seen - self.teacher(batch["real"])).square().sum(), len(seen)

    def probe_loss(self, batch):
        guess = self.probe(self.student(batch["real"]))
        return (guess - batch["real"]).square().sum(), len(guess)


class Teacher(hvdtrain.Hook):
    @torch.no_grad()
    def on_step(self, run, metrics):
        task = run.task
        for slow, fast in zip(task.teacher.parameters(), task.student.parameters(), strict=True):
            slow.lerp_(fast, 0.25)


class Switch(hvdtrain.Hook):
    """Keeps a part frozen up to a step."""

    def __init__(self, part, until):
        self.part, self.until = part, until

    def on_start(self, run):
        self.on_step(run, {})

    def on_step(self, run, metrics):
        getattr(run.task, self.part).requires_grad_(run.step >= self.until)


class Reader(hvdtrain.Hook):
    """Compares each phase's gradient with its metrics, on rank 0 alone."""

    def on_step(self, run, metrics):
        assert run.optimizer is run.optimizers["critic"]
        for name, optimizer in run.optimizers.items() if run.folder else ():
            if f"{name}/loss" in metrics:
                held = optimizer.param_groups[0]["params"]
                norm = torch.stack([p.grad.norm() for p in held]).norm().item()
                assert abs(norm - metrics[f"{name}/grad_norm"]) < 1e-4 * norm


class Twins(hvdtrain.Task):
    """InfoNCE with a learned temperature. `mix` is used both in `embed` and in the joint loss."""

    def __init__(self, dropout=0.0, norm=False, fault=None):
        super().__init__()
        self.fault, self.chance = fault, random.Random(0)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            self.net, self.mix = network(5, dropout, norm), nn.Linear(5, 5)
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("centre", torch.zeros(5))
        self.register_buffer("steps", torch.tensor(0))

    def embed(self, batch):
        real = batch.pop("real").mul_(2)
        left, right = self.mix(self.net(real)), self.net(real + 0.3 * batch["noise"])
        self.log("size", left.detach().abs().sum())
        rows = {"views": (left, right), "id": batch["id"], "is_odd": batch["id"] % 2 == 1}
        if self.fault == "own generator":
            rows["views"] = (left + self.chance.random(), right)
        if self.fault == "neighbours":
            rows["views"] = (left - left.mean(0), right)
        if self.fault == "stacked":
            rows["views"] = torch.cat([left, right])
        if self.fault == "ragged":
            rows["more"] = left[:, : 1 + int(batch["id"][0] > 3)]
        if self.fault == "backward" and activity.step:
            left.sum().backward(retain_graph=True)
        if self.fault == "raises" and activity.step and 5 in batch["id"]:
            raise ValueError("the toy broke")
        return rows

    def joint_loss(self, embedded):
        (left, right), ids = embedded["views"], embedded["id"]
        left, right = left - self.centre, self.mix(right)
        logits = self.log_scale.exp() * functional.normalize(left) @ functional.normalize(right).T
        targets = torch.arange(len(ids), device=ids.device)
        self.log("right", (logits.argmax(1) == targets).sum())
        self.log("order", (ids * targets * embedded["is_odd"]).sum(), 1)
        if self.training:
            self.centre = self.centre.lerp(embedded["views"][0].detach().float().mean(0), 0.5)
            self.steps += 1
        reduction = "mean" if self.fault == "mean" else "sum"
        return functional.cross_entropy(logits.float(), targets, reduction=reduction), len(ids)


class Queued(hvdtrain.Task):
    """MoCo's queue and CLIP's clamp, with keys that have no graph."""

    def __init__(self, keeps=False):
        super().__init__()
        self.net, self.scale, self.keeps = network(5), nn.Parameter(torch.tensor(1.0)), keeps
        self.register_buffer("queue", torch.zeros(3, 5))
        self.rows = importlib.import_module("torchmetrics").SumMetric()

    def scores(self, totals):
        return {**super().scores(totals), "rows": self.rows.compute()}

    def embed(self, batch):
        self.size = batch["real"].square().mean()
        return self.net(batch["real"]), self.net(batch["real"] + 0.1 * batch["noise"]).detach()

    def joint_loss(self, embedded):
        queries, keys = embedded
        assert not keys.requires_grad
        if not self.training:
            self.rows.update(len(keys))
        self.scale.data.clamp_(0.999, 1.001)
        logits = self.scale * queries @ torch.cat([keys, self.queue]).T
        self.queue = torch.cat([keys, self.queue])[:3]
        loss = functional.cross_entropy(logits, torch.arange(len(keys)), reduction="sum")
        return loss + self.keeps * self.size, len(keys)


class Probed(Twins):
    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.probe = nn.Linear(5, 4)
        self.probe.weight.data.fill_(0.1), self.probe.bias.data.zero_()

    def probe_loss(self, batch):
        return (self.probe(self.net(batch["real"])) - batch["real"]).square().sum(), len(
            batch["id"]
        )


class Released(hvdtrain.Task):
    """Uses both names as it likes, as a task could before they meant anything."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 1)

    def joint_loss(self, first, second):
        return (first - second).square().sum()

    def loss(self, batch):
        return self.joint_loss(self.embed(batch["real"]), batch["share"]), len(batch["real"])


class Both(Twins):
    def loss(self, batch):
        return self.joint_loss(self.embed(batch))


class Lengths(Points):
    def __init__(self, count=120):
        super().__init__(count)
        self.sizes = [1 + index for index in range(count)]


def made_by_a_function():
    return Twins()


def load_momentum(checkpoint):
    state = load_file(checkpoint / "state.safetensors")
    found = (re.search(r"parameters\.(.*)\.momentum_buffer", name) for name in state)
    return {match[1]: state[match.string] for match in found if match}
