"""More of users' own code: state in odd places, and right code that might look wrong."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from users import Net, Rows

import hvdtrain


class Detector(Net):
    """Has a loss in training mode alone, as torchvision's detectors do, and that is a mean."""

    def loss(self, batch):
        assert self.training
        return functional.cross_entropy(self(batch[0]), batch[1]), len(batch[1])


class Ramp:
    def __init__(self):
        self.calls, self.levels = 0, np.zeros(2)


class Stateful(Net):
    """Keeps what its training passes change in every kind of place but a buffer."""

    def __init__(self):
        super().__init__()
        self.ramp, self.center = Ramp(), torch.zeros(6)
        self.prior = nn.Parameter(torch.zeros(1, 6), requires_grad=False)
        self.generators = (torch.Generator().manual_seed(0), np.random.default_rng(0))
        self.inner = torch.optim.Adam([self.prior], 0.1)

    def forward(self, x):
        if self.training:
            self.ramp.calls += 1
            self.ramp.levels += self.generators[1].normal()
            self.center.lerp_(torch.randn(6, generator=self.generators[0]), 0.1)
            self.prior.grad = x.mean(0, keepdim=True)
            self.inner.step()
        shift = self.center + self.prior + 0.1 * self.ramp.calls + float(self.ramp.levels[0])
        return super().forward(x + shift)


class Codebook(Net):
    """Moving averages of cluster sizes and sums, and their quotient, as in a VQ-VAE."""

    def __init__(self):
        super().__init__()
        self.register_buffer("code", torch.randn(32, 6))
        self.register_buffer("sums", self.code.clone())
        self.register_buffer("sizes", torch.zeros(32))

    def forward(self, x):
        if self.training:
            chosen = functional.one_hot(torch.cdist(x, self.code).argmin(1), 32).float()
            self.sizes.lerp_(chosen.sum(0), 0.01)
            self.sums.lerp_(chosen.T @ x, 0.01)
            self.code.copy_(self.sums / (self.sizes[:, None] + 1e-5))
        return super().forward(x)


class Bank(Net):
    """Can be evaluated once it has had `needs` training passes."""

    def __init__(self, needs):
        super().__init__()
        self.bank, self.needs = [], needs

    def loss(self, batch):
        self.bank += [batch[0]] * self.training
        return super().loss(batch)

    def statistics(self, batch):
        return {**super().statistics(batch), "key": self.bank[self.needs - 1].sum() * 0}


class SummingByHorovod(Net):
    def statistics(self, batch):
        from horovod.torch import allreduce

        return {"loss": allreduce(self.loss(batch)[0]), "count": len(batch[0])}


class WorstSoFar(Net):
    def __init__(self):
        import torchmetrics

        super().__init__()
        self.worst, self.plain = torchmetrics.MaxMetric(), {"seen": torchmetrics.SumMetric()}

    def statistics(self, batch):
        self.plain["seen"].update(len(batch[0]))
        return super().statistics(batch)

    def scores(self, totals):
        self.worst.update(loss := totals["loss"] / totals["count"])
        return {"loss": loss, "worst": self.worst.compute(), "seen": self.plain["seen"].compute()}


class SamplingAndBack(hvdtrain.Hook):
    def on_step(self, run, metrics):
        run.task.eval().train()


class MomentumAndBack(hvdtrain.Hook):
    def on_start(self, run):
        run.optimizer.param_groups[0]["momentum"] = 0.5

    def on_step(self, run, metrics):
        if run.step == 2:
            run.optimizer.param_groups[0]["momentum"] = 0.9


class Drawn(Rows):
    def __getitem__(self, index):
        return torch.randn(6), index % 2


class Tagged(Rows):
    """Its only array is a row of tags, which many examples share."""

    def __getitem__(self, index):
        return f"text {len(self)} {index}", torch.eye(6)[index % 3]


class Reading(Net):
    def loss(self, batch):
        return super().loss((batch[1], batch[1].argmax(1) % 2))
