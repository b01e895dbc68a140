"""A LightningModule and its data, which know nothing of hvdtrain. See docs/lightning.md."""

import lightning
import torch
from sklearn.datasets import make_moons
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import BinaryAccuracy


class Classifier(lightning.LightningModule):
    def __init__(self, width=32, lr=0.03):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 1))
        self.accuracy = BinaryAccuracy()

    def forward(self, points):
        return self.net(points).squeeze(1)

    def training_step(self, batch, batch_idx):
        points, labels = batch
        loss = functional.binary_cross_entropy_with_logits(self(points), labels)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        points, labels = batch
        logits = self(points)
        self.accuracy.update(logits.sigmoid(), labels)
        self.log("val_loss", functional.binary_cross_entropy_with_logits(logits, labels))
        self.log("val_acc", self.accuracy)

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).sigmoid()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Moons(lightning.LightningDataModule):
    def __init__(self, count=1000, batch_size=32):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        arrays = make_moons(self.hparams.count, noise=0.15, random_state=0)
        examples = TensorDataset(*(torch.tensor(array).float() for array in arrays))
        self.train_set, self.val_set = random_split(examples, [0.8, 0.2])

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.hparams.batch_size)
