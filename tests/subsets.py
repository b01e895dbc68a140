"""Data and tasks for the tests of subsets."""

import torch
from mixtures import Mean, Numbers


class Sorted(Numbers):
    """Each example is its own number, and its own class."""

    def __getitem__(self, index):
        return float(index)

    def metadata(self):
        return {"classes": self.count}


class Guess(Mean):
    def __init__(self, classes=None):
        super().__init__()
        self.register_buffer("classes", torch.tensor(classes))

    def predict(self, batch):
        return batch["values"]


class Anchored(Mean):
    """Fails unless each example comes with its own reference row."""

    def reference_rows(self, batch):
        return 2 * batch["values"][:, None]

    def loss(self, batch):
        batch, rows = batch
        assert torch.equal(rows[:, 0], 2 * batch["values"])
        return super().loss(batch)
