"""What the benchmarks train: the recipes on the sample data or on made-up data, as overrides."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import torch

from benchmarks.measure import ON_GPUS, ROOT
from hvdtrain.selftest.workloads import FULL_SIZE, full_size

# Steps to time on CPUs: some seconds of each.
STEPS = {"resnet20": 24, "resnet34": 4, "gnmt_small": 12, "las_small": 48, "mmi_small": 48}
MLP = ["model._target_=benchmarks.models.Mlp", "~model.depth", "data=image_folder"]
TRANSFORMER_PARAMETERS = 88_201_728
_TRANSFORMERS = {
    "transformer": "width:768,hidden:3072,layers:12,heads:12",
    "tiny_transformer": "width:8,hidden:8,layers:2,heads:2",
}


def unpack(data: Path, folder: Path) -> None:
    for name in (
        "images/cifar10-subset",
        "images/fashion-mnist-subset",
        "images/jpeg-variety",
        "speech/fsdd",
    ):
        with tarfile.open(data / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    shutil.copytree(
        data / "translation/multi30k", folder / "multi30k", copy_function=shutil.copyfile
    )
    (folder / "multi30k").chmod(0o755)
    for number, photograph in enumerate(sorted(folder.glob("jpeg-variety/*/*.jp*g"))):
        (place := folder / f"photographs/train/{number}").mkdir(parents=True)
        for copy in range(100):
            (place / f"{copy}.jpg").hardlink_to(photograph)
    prepare = ROOT / "examples/digits/prepare.py"
    subprocess.run(
        [sys.executable, prepare, folder / "fsdd/recordings", folder / "digits"], check=True
    )


def overrides(name: str, folder: Path, steps: int | None) -> list[str]:
    """Without `steps`, a workload trains to its end, and is evaluated."""
    if name in FULL_SIZE:
        gpus = torch.cuda.device_count()
        return [*full_size(name, max(1, gpus), bool(gpus), steps).overrides, "cluster.threads=1"]
    if sizes := _TRANSFORMERS.get(name):
        text = "_target_:tests.transformer.Text,count:1000,length:65,words:4096"
        words = ["~model", f"+model={{_target_:tests.transformer.Transformer,words:4096,{sizes}}}"]
        words += ["~data.train", f"+data.train={{{text}}}", "optim=adamw", "optim.lr=1e-4"]
        return [*words, "batch.size=2", "data.val=null", f"train.max_steps={steps}"]
    pairs, val = (
        f"[{folder}/multi30k/{n}.en.gz,{folder}/multi30k/{n}.de.gz]" for n in ("train", "val")
    )
    chosen = {
        "resnet20": ["experiment=cifar10", f"data.root={folder}/cifar10"],
        "resnet34": [
            *("model=resnet34", "data=image_folder", f"data.root={folder}/photographs"),
            *("data.train.image_size=224", f"batch.size={32 if ON_GPUS else 4}", "optim.lr=0.001"),
        ],
        "gnmt_small": ["experiment=gnmt_small", f"data.train.path={pairs}", f"data.val.path={val}"],
        "las_small": ["experiment=las_small", f"data.train.path={folder}/digits/train"],
        "mmi_small": ["experiment=mmi_small", f"data.train.path={folder}/digits/train"],
        # 24.7 MB of weights, and little to compute.
        "mlp": [
            *MLP,
            f"data.root={folder}/cifar10",
            "model.width=2000",
            "batch.size=8",
            "optim.lr=0.001",
        ],
        # 3.3 MB.
        "fashion_mlp": [
            *(*MLP, f"data.root={folder}/fashion-mnist", "model.width=1024", "optim.lr=0.01"),
            *("data.train.augment=false", "train.epochs=4", "sync.approximation_rank=4"),
        ],
    }[name]
    length = ["data.val=null", f"train.max_steps={steps}"] if steps else []
    return [*chosen, *length, "cluster.threads=1"]
