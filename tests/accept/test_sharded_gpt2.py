"""GPT-2 on four ranks that have too little memory for it unsharded."""

import contextlib
import os
import re
import time
from pathlib import Path

import pytest
import torch
import transformers
from harness import Run, command, execute

from hvdtrain.recipes.huggingface import HuggingFace

pytestmark = [pytest.mark.accept, pytest.mark.timeout(3000)]

GPT, RANKS, LIMIT = "openai-community/gpt2", 4, 1_750_000_000


@contextlib.contextmanager
def limited(size):
    """Give a prefix for commands, whose processes the kernel kills past `size` bytes in all."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controller: path for _, controller, path in lines}
    mount, limit = ("/memory", "memory.limit_in_bytes") if "memory" in paths else ("", "memory.max")
    group = Path(f"/sys/fs/cgroup{mount}{paths[mount[1:]]}/hvdtrain-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"no cgroup can be made here: {error}")
    try:
        (group / limit).write_text(str(size))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        time.sleep(1)
        group.rmdir()


def test_it_is_refused_whole_and_trains_and_exports_sharded(shared, tmp_path):
    settings = ["model=huggingface", f"model.name={GPT}", "data=text", "optim=adamw"]
    settings += [f"data.train.path={shared('translation/multi30k/train.en.gz')}", "data.val=null"]
    settings += ["optim.lr=5e-5", "batch.size=4", "train.max_steps=12", "log.every_steps=1"]
    run = Run(tmp_path / "run")
    with limited(RANKS * LIMIT) as prefix:
        words = [*prefix, *command(*settings, f"run.dir={run.path}", ranks=RANKS)]
        (refused := execute(words, 600)).refused("does not fit in memory")
        override = re.search(r"Set (train.shard=\w+)", refused.output)[1]
        print(re.search("Error: .*", refused.output)[0])
        for pause in (["train.stop_after=6"], []):
            result = execute([*words, override, *pause], 1200)
            assert result.status == 0 and "built whole" not in result.output, result.output
    losses = [line["loss"] for line in run.steps]
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}; {run.summary['speed']['memory'] / 1e9} GB")
    assert override == "train.shard=weights" and losses[-1] < losses[0] - 0.5

    # What the libraries take, and a third of the model.
    with limited(600_000_000) as prefix:
        result = execute([*prefix, *command("export", run.path, tmp_path / "export")], 600)
    assert result.status == 0, result.output
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    tokenizer, task = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "export"),
        HuggingFace(GPT),
    )
    ids = tokenizer("Two dogs play in the", return_tensors="pt").input_ids
    before = task.eval()(ids).logits
    task.load_state_dict(run.weights)
    assert exported(ids).logits.equal(task(ids).logits)
    assert not torch.allclose(before, task(ids).logits, atol=0.1)
