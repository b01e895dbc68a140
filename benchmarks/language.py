"""Chat fine-tuning beside TRL, and how mixtures and tokenizing grow with their data."""

import contextlib
import gzip
import json
import random
import re
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.measure import QUIET, Bench, Finished, spread
from hvdtrain.checkpoint import format as checkpoints
from hvdtrain.checkpoint.manifest import read_manifest
from hvdtrain.distributed.inventory import cpu_has_bf16
from hvdtrain.text import table
from tests import chats
from tests.s3 import free_ports

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PEAK = "hooks.peak._target_=tests.transformer.PeakMemory"
# Everyone trains two epochs of these chats, and the second is timed.
_CHATS = 64
# Half of what TRL's default of 8 chats comes to, so that all have as many exchanges and updates.
_TOKENS = 768
# Both default to bf16, which would take hours on a CPU that has to emulate it.
_PRECISION = "bf16" if torch.cuda.is_available() or cpu_has_bf16() else "fp32"
_TUNED = {"pad_to_multiple_of": None, "gradient_checkpointing": False}
_TUNED |= {"ddp_find_unused_parameters": False, "gradient_accumulation_steps": 2}
# What hvdtrain tells glibc by itself. It speeds TRL up by half.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "packed": {**_TUNED, "packing": True, "max_length": _TOKENS, "per_device_train_batch_size": 1},
    # The file is sorted, which is what group_by_length comes to on a large set.
    "by length": {
        **_TUNED,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 4,
    },
}


def run_trl(bench: Bench, kind: str, file: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the results of two ranks."""
    words = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words += [f"--master-port={free_ports(1)[0]}", "-m", "benchmarks.contenders.with_trl"]
    printed = bench.run([*words, kind, MODEL, file, json.dumps(settings)], None)
    return list(map(json.loads, re.findall(r"(?m)^result: (.*)", printed)))


def beside_trl(bench: Bench) -> Any:
    sentences = chats.pairs(bench.data / "translation/multi30k", "train")
    rows = sorted(chats.chats(sentences, _CHATS), key=lambda chat: len(str(chat)))
    file = chats.write(bench.folder / "chats.jsonl", rows)
    names = ["hvdtrain", *TRL_SETTINGS]
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in names}
    for repeat in range(bench.repeats):
        for name in random.Random(repeat).sample(names, len(names)):
            found[name].append(
                _ours(bench, file) if name == "hvdtrain" else _trl(bench, file, name)
            )
            print(f"{name}, in {_PRECISION}: {found[name][-1][0]:.0f} tokens a second", flush=True)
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
        words += [f"data.train.path={file}", f"batch.max_tokens={_TOKENS}", "batch.per_rank=2"]
        words += ["train.epochs=2", "log.every_steps=1", _PEAK, f"run.dir={folder}"]
        printed = bench.run([*words, f"train.precision={_PRECISION}"])
        ends = {line["epoch"]: line["time"] for line in Finished(Path(folder)).lines}
    tokens = int(re.search(r"([\d,]+) tokens, ", printed)[1].replace(",", ""))
    return tokens / (ends[1] - ends[0]), _peak(printed)


def _trl(bench: Bench, file: Path, name: str) -> tuple[float, int]:
    settings = {"assistant_only_loss": True, "num_train_epochs": 2, **TRL_SETTINGS[name]}
    settings["bf16"] = _PRECISION == "bf16"
    bench = bench if name == "defaults" else replace(bench, env=_ALLOCATOR)
    ranks = run_trl(bench, "sft", file, settings)
    seconds = max(rank["ends"][-1] - rank["ends"][len(rank["ends"]) // 2 - 1] for rank in ranks)
    return sum(rank["tokens"] for rank in ranks) / 2 / seconds, max(rank["peak"] for rank in ranks)


def _peak(printed: str) -> int:
    return max(map(int, re.findall(r"peak of rank \d+: (\d+)", printed)))


def large_mixture(bench: Bench) -> Any:
    """Time whole jobs: one that takes the first step, and one that resumes for the last."""
    folder, blocks = bench.folder / "mixture", 1000
    words = ["hvdtrain", *QUIET, "--config-dir", "tests/conf", "model=mean", "data=mean", _PEAK]
    words += [
        "data.val=null",
        "data.train.block=null",
        f"train.epochs={blocks}",
        f"run.dir={folder}",
    ]
    words += ["data.train.sources.near.count=750e6", "data.train.sources.far.count=250e6"]
    bench, found = replace(bench, env={"PYTHONPATH": "tests"}), {}

    def timed(name: str, *more: str) -> None:
        started = time.perf_counter()
        printed = bench.run([*words, *more], None)
        found[name] = seconds, peak = time.perf_counter() - started, _peak(printed)
        print(f"{name} of a billion examples: {seconds:.1f} s, {peak / 1e6:.0f} MB", flush=True)

    timed("The first step", "train.stop_after=1")
    _skip_to_the_last_step(folder, blocks)
    timed("A resume for the last step")
    summary = Finished(folder).summary
    assert (summary["status"], summary["timing"]["steps"]) == ("finished", 1), summary
    return found


def _skip_to_the_last_step(folder: Path, blocks: int) -> None:
    """Rewrite the run's checkpoint as if it had taken all steps but one."""
    (checkpoint,) = folder.glob("checkpoints/step-*")
    weights, state = checkpoints.read(checkpoint).copy().unpack()
    steps = Finished(folder).summary["total_steps"] // blocks
    position = {**state["progress"]["position"], "epoch": blocks - 1, "step": steps - 1}
    state["progress"] |= {"position": position, "examples": 10**9 - 32}
    state["plan"] = None
    facts = {k: v for k, v in read_manifest(checkpoint).items() if k != "sha256"}
    checkpoints.write(checkpoint, checkpoints.Snapshot.of(weights, state), facts)


def tokenizing(bench: Bench) -> Any:
    """The memory is that of the process and its workers together, by their proportional shares."""
    text = gzip.decompress((bench.data / "translation/multi30k/train.en.gz").read_bytes())
    found = {}
    for copies in (20, 200):
        (file := bench.folder / f"{copies}.txt").write_bytes(text * copies)
        with bench.started(["benchmarks.language", file], None) as job:
            peak, process = 0, psutil.Process(job.process.pid)
            while job.process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(each.memory_full_info().pss for each in family))
                time.sleep(0.5)
            seconds = float(job.output().split()[-1])
        found[copies] = seconds, peak
        print(f"{file.stat().st_size / 1e6:.0f} MB of text: {seconds:.1f} s, {peak / 1e6:.0f} MB")
    return found


if __name__ == "__main__":
    from hvdtrain.recipes.language import Tokens

    corpus, begun = Tokens(sys.argv[1], "openai-community/gpt2"), time.perf_counter()
    corpus.prepare()
    print(time.perf_counter() - begun)
