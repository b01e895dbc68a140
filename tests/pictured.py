"""A task and a hook that log text and images."""

import sys

import phased
import torch
import toys

import hvdtrain

HOSTILE = "../../<script>alert(1)</script>"


class Showing(toys.ConvNet):
    """It logs on every call. Example 23 is in few microbatches, and on any rank."""

    def loss(self, batch):
        if self.training:
            shown = batch["image"][:, :1].clone()
            self.log_image("inputs", shown)
            shown.zero_()  # too late to matter
            ids = batch["id"].tolist()
            self.log_text("ids", str(ids))
            if 23 in ids:
                self.log_text("rare", str(ids))
        return super().loss(batch)

    def statistics(self, batch):
        if batch["id"].min() > 0:
            self.log_text("ids", str(batch["id"].tolist()))
        return super().statistics(batch)

    def scores(self, totals):
        self.log_image("confusion", torch.eye(3))
        return super().scores(totals)


class OnlyImages(toys.ConvNet):
    """Nothing here reads from the device."""

    def loss(self, batch):
        self.log_image("inputs", batch["image"][:, :1])
        return super().loss(batch)


class TwoChannels(toys.ConvNet):
    def statistics(self, batch):
        self.log_image("inputs", batch["image"])
        return super().statistics(batch)


class Notes(hvdtrain.Hook):
    def on_start(self, run):
        run.log_text("start", "begun")

    def on_step(self, run, metrics):
        run.log_text(HOSTILE, f"<b>{run.step}</b>")
        run.log_text(HOSTILE, "a second in one step")

    def on_evaluation(self, run, scores):
        run.log_image("val/grey", torch.full((5, 7), run.step, dtype=torch.uint8))

    def on_end(self, run, summary):
        run.log_text("end", summary["status"])


def skinny_mlflow():
    """MLflow's writer where only mlflow-skinny is installed."""
    from hvdtrain.recipes.mlflow import MLflow

    sys.modules["sqlalchemy"] = None
    return MLflow()


class Twins(phased.Probed):
    def embed(self, batch):
        self.log_text("embedded", str(batch["id"].tolist()))
        return super().embed(batch)

    def joint_loss(self, embedded):
        self.log_text("met", str(embedded["id"].tolist()))
        return super().joint_loss(embedded)

    def probe_loss(self, batch):
        self.log_text("probed", str(batch["id"].tolist()))
        return super().probe_loss(batch)


class Weights(hvdtrain.Hook):
    def on_step(self, run, metrics):
        run.log_image("weights", run.task.layers[-1].weight)
