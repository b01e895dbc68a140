"""distilgpt2 on the English side of Multi30k, and in the Hugging Face example."""

import gzip
import json
import shutil
import sys

import pytest
import torch
import transformers
from harness import TESTS, execute, hvdtrain, train
from safetensors.torch import load_file
from test_check_recipes import assert_no_findings
from test_huggingface import GPT

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import Position
from hvdtrain.data.source import Source
from hvdtrain.recipes.huggingface import HuggingFace, Text

pytestmark = [pytest.mark.accept, pytest.mark.timeout(1800)]

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
STEPS, COMPARED = 20, 5
# Loads an export where hvdtrain cannot be imported and the hub cannot be asked.
LOAD = """
import os, sys
os.environ["HF_HUB_OFFLINE"], sys.modules["hvdtrain"] = "1", None
import safetensors.torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert model.lm_head.weight is model.transformer.wte.weight
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
tokens = tokenizer("Friday: clear", return_tensors="pt")
results = {"logits": model(**tokens).logits, "ids": tokens.input_ids}
safetensors.torch.save_file(results, sys.argv[2])
"""


def logits_agree(export, run, scratch, python=sys.executable):
    result = execute([python, "-c", LOAD, export, scratch / "logits"], cwd=scratch)
    assert result.status == 0, result.output
    theirs, task = load_file(scratch / "logits"), HuggingFace(GPT).eval()
    before = task(theirs["ids"]).logits
    task.load_state_dict(run.weights)
    torch.testing.assert_close(task(theirs["ids"]).logits, theirs["logits"])
    assert not torch.allclose(before, theirs["logits"], atol=0.1)


def test_example_trains_on_two_ranks_and_its_export_stands_alone(tmp_path):
    folder = shutil.copytree(TESTS.parent / "examples/huggingface", tmp_path / "example")
    settings = ["--config-dir", "conf", "experiment=forecasts", "eval.every_steps=2"]
    run = train(
        folder / "run",
        *settings,
        "checkpoint.every_steps=99",
        "checkpoint.keep_best=0",
        ranks=2,
        cwd=folder,
        timeout=600,
    )
    losses = [line["val"]["loss"] for line in run.lines if "val" in line]
    assert losses[-1] < losses[0] and "Warning" not in run.result.output
    assert hvdtrain("export", run.path, tmp_path / "export").status == 0
    logits_agree(tmp_path / "export", run, tmp_path)

    offline = {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    scored = hvdtrain("eval", tmp_path / "export", f"data.val.path={folder}/val.txt", env=offline)
    assert json.loads(scored.stdout)["loss"] == pytest.approx(losses[-1], rel=1e-5), scored.output
    prompts, short = ["Monday: showery. Wind from", "Friday:"], "model.generation.max_new_tokens=4"
    said = hvdtrain(
        "predict", tmp_path / "export", short, stdin="\r\n".join(prompts).encode(), env=offline
    )
    lines = said.stdout.splitlines()
    assert all(a.startswith(b) and a != b for a, b in zip(lines, prompts, strict=True)), said.output
    shutil.rmtree(tmp_path)  # over a gigabyte


def test_fine_tuning_matches_a_plain_loop_lowers_the_loss_and_exports(shared, tmp_path):
    files = {split: shared(f"translation/multi30k/{split}.en.gz") for split in ("train", "val")}
    settings = [
        "model=huggingface",
        f"model.name={GPT}",
        "data=text",
        "optim=adamw",
        "optim.lr=5e-5",
    ]
    settings += [f"data.{split}.path={file}" for split, file in files.items()]
    settings += [f"model.options.{name}=0.0" for name in NO_DROPOUT]
    settings += ["batch.size=8", f"train.max_steps={STEPS}", "log.every_steps=1"]
    run = train(tmp_path / "run", *settings, ranks=2, timeout=1500)

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT, **NO_DROPOUT)

    def sentences(split):
        with gzip.open(files[split], "rt", encoding="utf-8") as file:
            return [line.strip() + tokenizer.eos_token for line in file]

    def mean_loss(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        return model(**batch, labels=labels).loss, (labels[:, 1:] != -100).sum()

    with torch.no_grad():
        val = sorted(sentences("val"), key=len)
        parts = [mean_loss(val[start : start + 32]) for start in range(0, len(val), 32)]
    before = (sum(loss * count for loss, count in parts) / sum(count for _, count in parts)).item()
    print(f"validation loss {before:.3f} before, {run.summary['val']['loss']:.3f} after")
    assert run.summary["val"]["loss"] < before - 0.3

    plan = Source(Text(str(files["train"]), GPT), "train").plan(BatchConfig(size=8), seed=0)
    optimizer, texts = torch.optim.AdamW(model.parameters()), sentences("train")
    for line, step in zip(run.steps[:COMPARED], plan.steps(Position(2)), strict=False):
        loss, _ = mean_loss([texts[i] for part in step.microbatches for i in part.examples])
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        print(f"step {line['step']}: {line['loss']:.6f} and {loss.item():.6f}")
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)

    assert hvdtrain("export", run.path, tmp_path / "export").status == 0
    # An environment with this one's libraries, but not its editable hvdtrain.
    assert execute([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"]).status == 0
    (packages,) = tmp_path.glob("bare/lib/*/site-packages")
    (packages / "libraries.pth").write_text(torch.__path__[0].removesuffix("/torch"))
    logits_agree(tmp_path / "export", run, tmp_path, tmp_path / "bare/bin/python")
    assert json.loads((tmp_path / "export/export.json").read_text())["steps"] == [STEPS]


@pytest.mark.usefixtures("cache")
def test_check_raises_no_false_alarm_on_the_example(tmp_path):
    folder = shutil.copytree(TESTS.parent / "examples/huggingface", tmp_path / "example")
    assert_no_findings("--config-dir", "conf", "experiment=forecasts", cwd=folder, timeout=900)
