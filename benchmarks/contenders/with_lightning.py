"""Lightning's Trainer with its ddp strategy, and no progress bar, logger or checkpoints."""

import os
from typing import Any

import lightning
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from benchmarks.contenders.job import Job


class Module(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.model = job, job.model

    def training_step(self, batch: Any) -> Any:
        return self.model(batch)

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        self.job.end_step(outputs["loss"])

    def configure_optimizers(self) -> Any:
        return self.job.optimizer()


def seconds_a_step(overrides: list[str], name: str) -> float:
    job, neighbours = Job(overrides), int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator=job.device.type,
        strategy="ddp",
        devices=neighbours,
        num_nodes=int(os.environ["WORLD_SIZE"]) // neighbours,
        plugins=[TorchElasticEnvironment()],
        max_epochs=1,
        gradient_clip_val=job.config.optim.clip_norm,
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(Module(job), job.loader)
    return job.seconds_a_step()
