"""Tell two spirals apart. docs/tutorial.md walks through this."""

import torch
from torch import nn
from torch.nn import functional

import hvdtrain


class Spirals(torch.utils.data.TensorDataset):
    def __init__(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        labels = torch.arange(count) % 2
        turn = 0.5 + 5 * torch.rand(count, generator=generator)
        angle = turn + torch.pi * labels
        points = turn[:, None] / 3 * torch.stack([angle.cos(), angle.sin()], 1)
        super().__init__(points + 0.05 * torch.randn(count, 2, generator=generator), labels)


class Classifier(hvdtrain.Task):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
        )

    def loss(self, batch):
        points, labels = batch
        logits = self.net(points)
        self.log("accuracy", (logits.argmax(1) == labels).sum())
        return functional.cross_entropy(logits, labels, reduction="sum"), len(labels)

    def predict(self, batch):
        return self.net(batch[0]).argmax(1)
