"""Small datasets and a task for the tests of mixtures."""

import numpy as np
import torch

import hvdtrain


class Numbers:
    """Made up as it is read, so it may be of any length. Its noise is an augmentation."""

    def __init__(self, count, centre=0.0, noise=0.0, sized=False, weights=None, shards=None):
        self.count, self.centre, self.noise, self.epoch = int(count), centre, noise, None
        self.sizes = np.arange(self.count) % 7 + 1 if sized is True else sized or None
        self.weights = weights
        if shards:
            self.shard_lengths = shards

    def __len__(self):
        return self.count

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        assert 0 <= index < self.count
        return self.centre + index % 10 / 10 + self.noise * float(torch.randn(()))

    def collate(self, examples):
        return {"values": torch.tensor(examples)}


class Words(Numbers):
    """Its examples and those of `Numbers` cannot be collated together."""

    def __getitem__(self, index):
        return str(super().__getitem__(index))

    def collate(self, examples):
        return {"values": torch.tensor([float(text.strip()) for text in examples])}


class Mean(hvdtrain.Task):
    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros(2))

    def loss(self, batch):
        return (batch["values"] - self.mean.sum()).square().sum(), len(batch["values"])


def built():
    sources = {"a": {"weight": 1, "dataset": Numbers(8)}, "b": {"weight": 1, "dataset": Words(8)}}
    return hvdtrain.Mixture(sources)
