"""Modules in Lightning's usual styles. None knows of hvdtrain, and all run under its Trainer."""

import copy
from collections import defaultdict

import blockwise
import lightning
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, random_split


def points(count, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


class Points(lightning.LightningDataModule):
    classes = 3

    def __init__(self, batch_size=16, shuffle=False, split_seed=1):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        seed = self.hparams.split_seed
        generator = torch.Generator().manual_seed(seed) if seed else torch.default_generator
        self.train_set, self.val_set = random_split(points(69), [32, 37], generator)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=self.hparams.shuffle)

    def val_dataloader(self):
        return DataLoader(self.val_set, 10)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 3), batch[1]


class Classifier(lightning.LightningModule):
    """Hyperparameters, torchmetrics, a head that `setup` makes, and one cycle."""

    def __init__(self, width=8, lr=0.05, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Dropout(dropout))
        kind = {"task": "multiclass", "num_classes": 3}
        self.train_acc = torchmetrics.Accuracy(**kind)
        scores = {"acc": torchmetrics.Accuracy, "f1": torchmetrics.F1Score}
        scores |= {"auroc": torchmetrics.AUROC}
        self.scores = torchmetrics.MetricCollection(
            {name: metric(average="macro", **kind) for name, metric in scores.items()},
            prefix="val/",
        )
        self.best = torchmetrics.MinMetric()

    def setup(self, stage):
        if not hasattr(self, "head"):
            self.head = nn.Linear(self.hparams.width, self.trainer.datamodule.classes)

    def forward(self, x):
        return self.head(self.body(x + torch.zeros(6, device=self.device)))

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = functional.cross_entropy(logits := self(x), y)
        self.train_acc(logits, y)
        self.log("train/loss", loss, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log("train/acc", self.train_acc, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.scores.update(logits := self(x).float(), y)
        self.log("val/loss", functional.cross_entropy(logits, y))
        self.log_dict(self.scores)

    def on_validation_epoch_end(self):
        self.best.update(self.trainer.callback_metrics["val/loss"])
        self.log("val/best", self.best.compute())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.1)
        steps = self.trainer.estimated_stepping_batches
        scheduler = lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


class Autoencoder(pytorch_lightning.LightningModule):
    """The older package, its own loaders, outputs in lists, and a plateau in the training loss."""

    def __init__(self, batch_size=16, shuffle=False):
        super().__init__()
        self.batch_size, self.shuffle = batch_size, shuffle
        self.encoder, self.decoder = nn.Linear(6, 3), nn.Linear(3, 6)
        self.error = torchmetrics.MeanSquaredError()
        self.penalty, self.losses, self.errors = 0.0, [], defaultdict(list)

    def train_dataloader(self):
        return DataLoader(points(32), self.batch_size, shuffle=self.shuffle)

    def val_dataloader(self):
        return [DataLoader(points(21, 1), 16), DataLoader(points(12, 2), 16)]

    def training_step(self, batch):
        code = self.encoder(batch[0])
        loss = functional.mse_loss(self.decoder(code), batch[0]) + self.penalty * code.abs().mean()
        self.losses.append(loss)
        return {"loss": loss, "code": code}

    def on_train_epoch_end(self):
        self.log("epoch_loss", mean := torch.stack(self.losses).mean())
        self.penalty += mean.item() / 10
        self.losses.clear()

    def on_validation_epoch_start(self):
        self.errors.clear()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        output = self.decoder(self.encoder(batch[0]))
        errors = (output - batch[0]).square().mean(1)
        self.error.update(output, batch[0])
        self.errors[dataloader_idx].append(errors)
        self.log("val_loss", errors.mean())
        self.log("worst", errors.max(), reduce_fx="max")
        self.log("seen", float(len(errors)), reduce_fx=torch.sum)

    def on_validation_epoch_end(self):
        errors = self.all_gather(torch.cat(self.errors[0] + self.errors[1]))
        by_place = (errors * torch.arange(len(errors), device=self.device)).mean()
        self.log_dict(
            {"median": errors.median(), "by_place": by_place, "mse": self.error.compute()}
        )
        self.error.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)
        # No epoch is that much better, so the rate falls.
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "epoch_loss"}


class Sentences(lightning.LightningDataModule):
    def __init__(self, batch_size=16, shuffle=False):
        super().__init__()
        self.batch_size, self.shuffle = batch_size, shuffle

    def setup(self, stage=None):
        generator = torch.Generator().manual_seed(0)
        self.rows = [torch.randint(1, 9, (2 + n % 5,), generator=generator) for n in range(55)]

    def collate(self, rows):
        return {"tokens": pad_sequence(rows, batch_first=True)}

    def train_dataloader(self):
        return DataLoader(self.rows[:32], self.batch_size, self.shuffle, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.rows, 7, sampler=range(32, 55), collate_fn=self.collate)


class Distiller(lightning.LightningModule):
    """A mean over tokens, groups, chained schedulers, and a teacher that follows the student."""

    def configure_model(self):
        if not hasattr(self, "student"):
            self.student = nn.Sequential(nn.Embedding(9, 5), nn.LeakyReLU(0.5), nn.Linear(5, 9))
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        tokens, following = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
        logits, labels = self.student(tokens)[following > 0], following[following > 0]
        gap = (logits - self.teacher(tokens)[following > 0]).square().mean()
        loss = functional.cross_entropy(logits, labels) + self.current_epoch * gap
        self.log("loss", loss, batch_size=len(labels))
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        return loss * (1 + self.global_step / 10)

    def validation_step(self, batch, batch_idx):
        tokens = batch["tokens"]
        wrong = self.student(tokens[:, :-1]).argmax(2) != tokens[:, 1:]
        self.log("val_errors", wrong[tokens[:, 1:] > 0].sum().float(), reduce_fx="sum")
        logits, labels = self.teacher(tokens[:, 0]), tokens[:, 1]
        self.log("val_loss", functional.cross_entropy(logits, labels))

    def on_train_epoch_start(self):
        self.student[1].negative_slope /= 2

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        for own, other in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            own.lerp_(other, 0.3)

    def configure_optimizers(self):
        groups = [{"params": self.student[n].parameters(), "lr": 0.1 / (n + 1)} for n in (0, 2)]
        optimizer = torch.optim.Adam(groups)
        warm_up = lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 2)
        decay = lr_scheduler.CosineAnnealingLR(optimizer, 6)
        both = lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [2])
        halving = {"scheduler": lr_scheduler.MultiStepLR(optimizer, [1], 0.5), "frequency": 2}
        return [optimizer], [{"scheduler": both, "interval": "step"}, halving]


class Annealer:
    def __init__(self):
        self.weight = 1.0


class Plain(lightning.LightningModule):
    """The tests' variations start from this."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, 3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Deep(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(6, 4), blockwise.stack()

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self.blocks(self.first(batch[0])), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
