"""ImageNet-sized JPEGs, from files to normalised batches, beside torchvision's pipelines."""

import importlib.util
import io
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.measure import Bench, spread
from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.loader import LoaderOptions, load
from hvdtrain.data.plan import EpochPlan, Position
from hvdtrain.data.source import Source
from hvdtrain.distributed.tuning import keep_freed_memory
from hvdtrain.recipes.image import ImageFolder, ResNet, TFRecordImages, WebDatasetImages
from tests import shard_writers

FILES, BATCH, SIZE = 512, 32, 224
# In a round, the pipelines take turns, so that a busy moment falls on all alike.
TURNS, BATCHES = 4, 6
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# `make bench` puts torchvision here. In the environment itself, transformers would import it.
TORCHVISION = Path(sys.prefix) / "torchvision-for-bench"
PEERS = ("torchvision", "torchvision v2", "torchvision v2, tensors")

Batches = Iterator[torch.Tensor]


def beside_torchvision(bench: Bench) -> Any:
    if not (TORCHVISION.is_dir() or importlib.util.find_spec("torchvision")):
        print("It has not run: torchvision is missing. `make bench` installs it.")
        return None
    root = bench.folder / "imagenet"
    sizes = write_sets(bench.folder / "jpeg-variety", root)
    print(f"{FILES} JPEGs of {statistics.mean(sizes) / 1e3:.0f} kB, in batches of {BATCH}")
    results = {}
    for place, workers in (("In a loader worker", 1), ("In the training process", 0)):
        output = bench.run(["benchmarks.images", root, workers, bench.repeats], ranks=None)
        rates = results[place] = json.loads(output.splitlines()[-1])
        print(f"{place}: images a processor second, and times {' | '.join(PEERS)}")
        for name, own in rates.items():
            ratios = [[a / b for a, b in zip(own, rates[peer], strict=True)] for peer in PEERS]
            print(f"  {name:32}{spread(own, 0):18}{' | '.join(map(spread, ratios))}")
    return results


def write_sets(samples: Path, root: Path) -> list[int]:
    """Save parts of the three large photographs in ImageNet's usual shapes. Returns their bytes."""
    names = ("wuffs/harvesters.jpeg", "torchvision/grace_hopper_517x606.jpg")
    photographs = [Image.open(samples / name) for name in (*names, "wuffs/hibiscus.regular.jpeg")]
    chance, examples = random.Random(0), []
    for number in range(FILES):
        label = number % 3
        shape = (375, 500) if label == 2 else chance.choice([(500, 375), (500, 375), (500, 333)])
        bleed, centre = chance.uniform(0, 0.03), (chance.random(), chance.random())
        image = ImageOps.fit(photographs[label], shape, Image.Resampling.LANCZOS, bleed, centre)
        # The quality is what gives ImageNet's 110 kB, with and without subsampled colour.
        content = io.BytesIO()
        image.save(content, "JPEG", quality=96, subsampling=chance.choice(["4:4:4", "4:2:0"]))
        examples.append((content.getvalue(), label))
        (folder := root / f"folders/{label}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.JPEG").write_bytes(content.getvalue())
    (root / "train-00000").write_bytes(shard_writers.tfrecord(examples, first_label=1))
    (root / "train.tar").write_bytes(shard_writers.tar(examples))
    return [len(content) for content, _ in examples]


def import_torchvision() -> Any:
    """PyPI's operators do not load beside a CPU build of torch. No pipeline here uses one."""
    sys.path.append(str(TORCHVISION))
    try:
        import torchvision
    except RuntimeError:
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
            del sys.modules[name]
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        import torchvision
    return torchvision


def theirs(root: Path, workers: int) -> dict[str, Batches]:
    """The last is the form that torchvision's guide to v2 recommends for speed."""
    torchvision = import_torchvision()
    v1, v2 = torchvision.transforms, importlib.import_module("torchvision.transforms.v2")
    crop = [v2.RandomResizedCrop(SIZE, antialias=True), v2.RandomHorizontalFlip()]
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    usual = [v1.RandomResizedCrop(SIZE), v1.RandomHorizontalFlip(), v1.ToTensor()]
    transforms = (
        v1.Compose([*usual, v1.Normalize(MEAN, STD)]),
        v2.Compose([*crop, v2.ToImage(), *floats]),
        v2.Compose([v2.ToImage(), *crop, *floats]),
    )

    def batches(transform: Any) -> Batches:
        dataset = torchvision.datasets.ImageFolder(root / "folders", transform)
        sampler = RandomSampler(dataset, num_samples=10**9)
        context = "fork" if workers else None  # a fresh process could not import it
        options = {"num_workers": workers, "multiprocessing_context": context}
        for images, _ in DataLoader(dataset, BATCH, sampler=sampler, **options):
            yield images

    return dict(zip(PEERS, map(batches, transforms), strict=True))


def ours(root: Path, workers: int) -> dict[str, Batches]:
    def batches(reader: Callable[..., Any], as_bytes: bool = False) -> Batches:
        dataset = reader(image_size=SIZE, channels=3, augment=True, as_bytes=as_bytes)
        dataset.prepare()
        steps = EpochPlan(FILES, None, BatchConfig(size=BATCH), seed=0).steps(Position(1))
        microbatches = (step.microbatches[0] for step in steps)
        how = LoaderOptions(torch.device("cpu"), seed=0, workers=workers)
        for loaded in load(Source(dataset, "data.train"), microbatches, how):
            yield loaded.batches[0][0]

    records = partial(TFRecordImages, str(root / "train-00000"), classes=1000, first_label=1)
    return {
        "data=imagenet": batches(records),
        "data=image_folder": batches(partial(ImageFolder, str(root / "folders"))),
        "data=webdataset": batches(partial(WebDatasetImages, str(root / "train.tar"))),
        "as_bytes, with the model's part": map(ResNet(3)._normalised, batches(records, True)),
        "as_bytes, without": batches(records, True),
    }


def processor_seconds() -> float:
    """Of this process and its workers, once those have filled their queues and are idle."""
    workers = psutil.Process().children(recursive=True)
    # Linux numbers a process's clock so (clock_getcpuclockid). psutil's ticks are 10 ms.
    clocks, before = [~worker.pid << 3 | 2 for worker in workers], -1.0
    while (used := sum(map(time.clock_gettime, clocks))) > before + 2e-4:
        before = used
        time.sleep(0.05)
    return used


def seconds_for(batches: Batches) -> float:
    workers, own = processor_seconds(), time.process_time()
    for images in itertools.islice(batches, BATCHES):
        assert images.shape == (BATCH, 3, SIZE, SIZE)
        images[:, 0, :, 0].max()  # a reader pays for mapping the shared pages
    return time.process_time() - own + processor_seconds() - workers


def main(root: Path, workers: int, repeats: int) -> None:
    torch.set_num_threads(1)
    pipelines = theirs(root, workers) | ours(root, workers)
    for batches in pipelines.values():
        seconds_for(batches)
    keep_freed_memory()  # as a rank does, though not its workers; torchvision gains by it too
    rates: dict[str, list[float]] = {name: [] for name in pipelines}
    for _ in range(repeats):
        turns = [list(map(seconds_for, pipelines.values())) for _ in range(TURNS)]
        for name, seconds in zip(pipelines, zip(*turns, strict=True), strict=True):
            rates[name].append(TURNS * BATCHES * BATCH / sum(seconds))
    print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
