"""What a joint loss costs in time and memory, on two views of made-up images."""

import contextlib
import random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import hvdtrain
from benchmarks.measure import Bench, spread
from benchmarks.peers import Contender
from hvdtrain.recipes.image import ResNet
from hvdtrain.text import byte_size

# On a GPU, ResNet-50 on 224 pixels; on a CPU, ResNet-20 on 32.
DEPTH, PIXELS, STEPS = (50, 224, 20) if torch.cuda.is_available() else (20, 32, 24)


class Views:
    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = torch.randint(256, (3, PIXELS, PIXELS), dtype=torch.uint8)
        return image, image.flip(-1)


class Joint(hvdtrain.Task):
    def __init__(self) -> None:
        super().__init__()
        self.net, self.log_scale = ResNet(128, DEPTH), torch.nn.Parameter(torch.tensor(2.0))

    def embed(self, batch: Any) -> tuple[Tensor, ...]:
        return functional.normalize(self.net(torch.cat(batch))).chunk(2)

    def joint_loss(self, embedded: Any) -> tuple[Tensor, int]:
        logits = self.log_scale.exp() * embedded[0] @ embedded[1].T
        right = torch.arange(len(logits), device=logits.device)
        return functional.cross_entropy(logits, right, reduction="sum"), len(right)


class Local(Joint):
    """The same work, with each microbatch's own examples for negatives."""

    def loss(self, batch: Any) -> tuple[Tensor, int]:
        return self.joint_loss(self.embed(batch))


class AfterSearch(hvdtrain.Hook):
    """cuDNN's search for kernels, in the first step, takes more memory than any step after it."""

    def on_step(self, run: Any, metrics: dict[str, Any]) -> None:
        if run.step == 1 and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()


def _settings(task: str, per_rank: int, steps: int) -> list[str]:
    words = ["~model", f"+model={{_target_:benchmarks.joint.{task}}}", "data.val=null"]
    words += ["~data.train", "+data.train={_target_:benchmarks.joint.Views}", "optim.lr=0.001"]
    words += ["batch.size=32", f"batch.per_rank={per_rank}", "optim.scaling=none"]
    return [*words, f"train.max_steps={steps}", "cluster.threads=1"]


def speed(bench: Bench, ranks: int = 2) -> Any:
    ratios: dict[int, list[float]] = {1: [], 4: []}
    with contextlib.ExitStack() as stack:
        job = Contender(bench, "hvdtrain", ranks, stack)
        for repeat in range(bench.repeats):
            for per_rank, found in ratios.items():
                seconds = {
                    task: job.run(_settings(task, per_rank, 3 + STEPS // per_rank))[0]
                    for task in random.Random(repeat).sample(["Joint", "Local"], 2)
                }
                found.append(seconds["Joint"] / seconds["Local"])
    for per_rank, found in ratios.items():
        print(f"A joint step's time over a local one's, {per_rank} a rank: {spread(found, 3)}")
    return ratios


def memory(bench: Bench) -> Any:
    peaks = {}
    for microbatches in (2, 64):
        with contextlib.ExitStack() as stack:
            job = Contender(bench, "hvdtrain", 1, stack)
            hook = "hooks.peak._target_=benchmarks.joint.AfterSearch"
            peaks[microbatches] = job.run([*_settings("Joint", microbatches, 5), hook])[1]
    few, many = peaks.values()
    print(
        f"Peak memory of a joint step: {byte_size(few)} with 2 microbatches, and "
        f"{byte_size(many)} with 64, which is {many / few:.3f} times as much"
    )
    return peaks
