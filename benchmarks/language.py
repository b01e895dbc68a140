"""Chat fine-tuning beside TRL, and how mixtures and tokenizing grow with their data."""

import json
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.measure import QUIET, Bench, spread
from hvdtrain.text import table
from tests import chats
from tests.s3 import free_ports

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Our summary leaves three steps out as warm-up, and so TRL's timing does.
_WARM_UP, _STEPS = 3, 7
# What TRL's default of 8 chats comes to, so that all have one exchange and update for as many.
_TOKENS = 1536
_TUNED = {"pad_to_multiple_of": None, "gradient_checkpointing": False, "ddp_find_unused_parameters": False}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "packed": {**_TUNED, "packing": True, "max_length": _TOKENS, "per_device_train_batch_size": 1},
    "by length": {**_TUNED, "train_sampling_strategy": "group_by_length"},
}


def run_trl(bench: Bench, kind: str, file: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the results of two ranks."""
    words = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words += [f"--master-port={free_ports(1)[0]}", "-m", "benchmarks.contenders.with_trl"]
    printed = bench.run([*words, kind, MODEL, file, json.dumps(settings)], None)
    return list(map(json.loads, re.findall(r"(?m)^result: (.*)", printed)))


def beside_trl(bench: Bench) -> Any:
    sentences = chats.pairs(bench.data / "translation/multi30k", "train")
    file = chats.write(bench.folder / "chats.jsonl", chats.chats(sentences, 2000))
    names = ["hvdtrain", *TRL_SETTINGS]
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in names}
    for repeat in range(bench.repeats):
        for name in random.Random(repeat).sample(names, len(names)):
            found[name].append(_ours(bench, file) if name == "hvdtrain" else _trl(bench, file, name))
    rows = []
    for name, results in found.items():
        speeds, peaks = zip(*results, strict=True)
        ratios = [ours[0] / speed for ours, speed in zip(found["hvdtrain"], speeds, strict=True)]
        rows.append([name, spread(speeds, 0), spread(ratios), spread([p / 1e9 for p in peaks])])
    print(table([["2 ranks", "real tokens a second", "ours to it", "peak GB"], *rows]), flush=True)
    return found


def _ours(bench: Bench, file: Path) -> tuple[float, int]:
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        words = ["hvdtrain", *QUIET, "experiment=sft", f"model.name={MODEL}", "data.val=null"]
        words += [f"data.train.path={file}", f"batch.max_tokens={_TOKENS}", "batch.per_rank=1"]
        words += [f"train.max_steps={_STEPS}", "hooks.peak._target_=tests.transformer.PeakMemory"]
        printed = bench.run([*words, f"run.dir={folder}"])
        speed = json.loads(Path(folder, "summary.json").read_text())["speed"]
    return speed["tokens_per_second"], max(map(int, re.findall(r"peak of rank \d+: (\d+)", printed)))


def _trl(bench: Bench, file: Path, name: str) -> tuple[float, int]:
    settings = {"assistant_only_loss": True, "max_steps": _STEPS, **TRL_SETTINGS[name]}
    ranks = run_trl(bench, "sft", file, settings)
    seconds = max(rank["ends"][-1] - rank["ends"][_WARM_UP - 1] for rank in ranks)
    tokens = sum(sum(rank["tokens"][_WARM_UP:]) for rank in ranks)
    return tokens / seconds, max(rank["peak"] for rank in ranks)
