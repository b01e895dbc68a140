"""Train with TRL, and print each rank's losses, real tokens, times and peak memory.

python -m torch.distributed.run ... -m benchmarks.contenders.with_trl sft|dpo MODEL FILE SETTINGS
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl


class Timer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def main(kind: str, model: str, file: str, settings: str) -> None:
    config, make = {"sft": (trl.SFTConfig, trl.SFTTrainer), "dpo": (trl.DPOConfig, trl.DPOTrainer)}[
        kind
    ]
    rows = datasets.Dataset.from_list(list(map(json.loads, Path(file).read_text().splitlines())))
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    if not torch.cuda.is_available():
        quiet |= {"use_cpu": True, "ddp_backend": "gloo"}
    timer, tokens = Timer(), []
    with tempfile.TemporaryDirectory() as folder:
        arguments = config(folder, **quiet, **json.loads(settings))
        trainer = make(model, args=arguments, train_dataset=rows, callbacks=[timer])
        collate = trainer.data_collator

        def counting(examples: list[dict[str, Any]]) -> Any:
            tokens.append(sum(len(example.get("input_ids", ())) for example in examples))
            return collate(examples)

        trainer.data_collator = counting
        trainer.train()
    result = {
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "tokens": sum(tokens),
        "ends": timer.ends,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    os.write(1, f"\nresult: {json.dumps(result)}\n".encode())


main(*sys.argv[1:])
