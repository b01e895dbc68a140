"""A model of your own, for the default dataset: 8x8 digits, already normalised."""

from torch import Tensor, nn

from hvdtrain import Task


class Mlp(Task):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)
        )

    def loss(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        images, labels = batch
        logits = self.layers(images)
        return nn.functional.cross_entropy(logits, labels, reduction="sum"), len(labels)
