"""A Wasserstein GAN with a gradient penalty, on 8x8 digits. docs/phases.md walks through this."""

import numpy as np
import torch
from torch import nn

import hvdtrain


def perceptron(inputs, width, outputs):
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width)]
    return nn.Sequential(*hidden, nn.LeakyReLU(0.2), nn.Linear(width, outputs))


class Gan(hvdtrain.Task):
    def __init__(self, noise=16, width=128, penalty=10.0):
        super().__init__()
        self.noise, self.penalty = noise, penalty
        self.generator, self.critic = perceptron(noise, width, 64), perceptron(64, width, 1)

    def fakes(self, images):
        return self.generator(torch.randn(len(images), self.noise, device=images.device))

    def critic_loss(self, batch):
        real = batch[0].flatten(1)
        fake = self.fakes(real).detach()
        share = torch.rand(len(real), 1, device=real.device)
        between = (share * real + (1 - share) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        distance = (self.critic(real) - self.critic(fake)).sum()
        self.log("distance", distance)
        return self.penalty * (slope.norm(dim=1) - 1).square().sum() - distance, len(real)

    def generator_loss(self, batch):
        return -self.critic(self.fakes(batch[0])).sum(), len(batch[0])

    def statistics(self, batch):
        real = batch[0].flatten(1)
        fake = self.fakes(real).float()
        self.log_image("samples", fake.view(-1, 1, 8, 8))
        both = torch.stack([real, fake]).double()
        return {"sums": both.sum(1), "products": both.mT @ both}

    def scores(self, totals):
        """The Fréchet distance between real and generated pixels. Less is better."""
        means = totals["sums"] / totals["examples"]
        real, fake = totals["products"] / totals["examples"] - means[:, None] * means[:, :, None]
        roots = np.linalg.eigvals(real @ fake).real.clip(0) ** 0.5
        apart = np.square(means[0] - means[1]).sum()
        return {"frechet": apart + np.trace(real + fake) - 2 * roots.sum()}

    def predict(self, batch):
        return self.fakes(batch[0])
