"""The language recipes on a real model, beside TRL, and on much data."""

import json
import re
import sys
import time

import chats
import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from harness import TESTS, Job, Run, command, execute, hvdtrain, train
from s3 import free_ports

from hvdtrain.data.formats.shard_cache import ShardCache
from hvdtrain.recipes.language import LanguageModel
from hvdtrain.recipes.language.batches import Example, collate

pytestmark = [pytest.mark.accept, pytest.mark.timeout(3600), pytest.mark.usefixtures("cache")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = {"ranks": 2, "timeout": 3000}


@pytest.fixture
def sentences(shared):
    folder = shared("translation/multi30k")
    return {split: chats.pairs(folder, split) for split in ("train", "val")}


def losses_of_trl(kind, file, **settings):
    pytest.importorskip("trl", reason="make bench installs TRL")
    settings |= {"per_device_train_batch_size": 2, "max_steps": 3, "logging_steps": 1}
    settings |= {"bf16": False, "lr_scheduler_type": "constant", "pad_to_multiple_of": None}
    settings |= {"train_sampling_strategy": "sequential"}
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    words += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    words += ["-m", "benchmarks.contenders.with_trl", kind, MODEL, file, json.dumps(settings)]
    result = execute(words, 1500, cwd=TESTS.parent)
    assert result.status == 0, result.output
    return json.loads(re.search(r"(?m)^result: (.*)", result.stdout)[1])["losses"]


def our_losses(folder, kind, file, *more):
    settings = [
        f"experiment={kind}",
        f"model.name={MODEL}",
        f"data.train.path={file}",
        "data.val=null",
    ]
    settings += ["batch.max_tokens=null", "batch.size=2", "batch.per_step=2", "batch.shuffle=false"]
    settings += ["schedule.shape=constant", "schedule.warmup=0", "train.precision=fp32"]
    run = train(folder, *settings, "train.max_steps=3", "log.every_steps=1", *more, **LONG)
    return [line["loss"] for line in run.steps]


def test_sft_has_trls_losses_packed_or_not(tmp_path, sentences):
    file = chats.write(tmp_path / "a.jsonl", chats.chats(sentences["train"], 12, turns=(1, 2, 3)))
    packed, padded = (
        our_losses(tmp_path / p, "sft", file, f"data.train.pack={p}") for p in ("true", "false")
    )
    theirs = losses_of_trl("sft", file, assistant_only_loss=True)
    print(f"\npacked {packed}\npadded {padded}\nTRL {theirs}")
    assert packed == pytest.approx(theirs, abs=1e-4) and packed == pytest.approx(padded, abs=1e-5)


@pytest.mark.parametrize("name", [MODEL, "distilbert/distilgpt2"])
@pytest.mark.parametrize(
    ("weights", "precision"),
    [("float32", torch.bfloat16), ("float32", torch.float16), ("bfloat16", torch.bfloat16)],
)
def test_rounding_in_a_trained_model_does_not_pass_for_a_leak(name, weights, precision):
    task = LanguageModel(name, options={"dtype": weights}).eval()
    examples = [Example(n, [~np.arange(400 + n, 406 + n, dtype=np.int32)]) for n in range(2)]
    with torch.no_grad(), torch.autocast("cpu", precision):
        packed, padded = (task.loss(collate(examples, pack))[0].item() for pack in (True, False))
    assert packed == pytest.approx(padded, rel=0.02)


def test_dpo_has_trls_losses(tmp_path, sentences):
    file = chats.write(tmp_path / "a.jsonl", chats.preferences(sentences["train"], 12))
    ours, theirs = our_losses(tmp_path / "run", "dpo", file), losses_of_trl("dpo", file)
    print(f"\nours {ours}\nTRL {theirs}")
    assert ours == pytest.approx(theirs, abs=1e-4) and round(ours[0], 4) == 0.6931


def test_lora_learns_to_translate_and_its_exports_load(tmp_path, sentences):
    import peft

    val = list(chats.chats(sentences["val"], 16, turns=(1, 2)))
    file = chats.write(tmp_path / "train.jsonl", chats.chats(sentences["train"], 400))
    settings = ["experiment=sft_lora", f"model.name={MODEL}", f"data.train.path={file}"]
    settings += [f"data.val.path={chats.write(tmp_path / 'val.jsonl', val)}", "train.max_steps=12"]
    run = train(
        tmp_path / "run",
        *settings,
        "batch.max_tokens=768",
        "batch.total=1536",
        "optim.lr=1e-3",
        "train.precision=fp32",
        **LONG,
    )
    for flags in ([], ["--merge"]):
        assert hvdtrain("export", run.path, tmp_path / f"export{len(flags)}", *flags).status == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export1")

    @torch.no_grad()
    def loss_of(loader, name):
        model, terms = loader.from_pretrained(name, dtype=torch.float32), []
        for chat in (row["messages"] for row in val):
            ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
            each = torch.nn.functional.cross_entropy(
                model(ids).logits[0, :-1], ids[0, 1:], reduction="none"
            )
            for turn in range(1, len(chat), 2):
                start = len(
                    tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True)[
                        "input_ids"
                    ]
                )
                terms.append(
                    each[
                        start - 1 : len(
                            tokenizer.apply_chat_template(chat[: turn + 1])["input_ids"]
                        )
                        - 1
                    ]
                )
        return torch.cat(terms).mean().item()

    before, merged = (
        loss_of(transformers.AutoModelForCausalLM, n) for n in (MODEL, tmp_path / "export1")
    )
    adapter = loss_of(peft.AutoPeftModelForCausalLM, tmp_path / "export0")
    size = sum(file.stat().st_size for file in run.checkpoints[-1].iterdir())
    ratio = size / (tmp_path / "export0/adapter_model.safetensors").stat().st_size
    print(f"\n{before=} {adapter=} {merged=} ours={run.summary['val']['loss']} {size=} {ratio=}")
    assert adapter < before - 0.2 and ratio < 5 and merged == pytest.approx(adapter, abs=1e-4)
    assert run.summary["val"]["loss"] == pytest.approx(adapter, abs=1e-4)


def test_pretrain_small_on_a_mixture_has_one_hash(tmp_path, shared):
    folder = shared("translation/multi30k")
    sources = (
        f"{{en:{{weight:3,path:{folder}/train.en.gz}},de:{{weight:1,path:{folder}/val.de.gz}}}}"
    )
    settings = ["experiment=pretrain_small", "data=token_mixture", f"data.train.sources={sources}"]
    settings += ["data.val=null", "data.train.block=64", "train.exact=true", "train.max_steps=6"]
    runs = [train(tmp_path / str(n), *settings, ranks=n) for n in (None, 2, 3)]
    train(tmp_path / "resumed", *settings, "train.stop_after=3", ranks=3)
    runs.append(train(tmp_path / "resumed", *settings, ranks=2))
    assert len({run.sha for run in runs}) == 1
    assert (
        "en: 48 of its 3,315" in runs[0].result.output
        and "de: 16 of its 230" in runs[0].result.output
    )


@pytest.mark.parametrize("kind", ["bin", "parquet"])
def test_text_on_s3_gives_the_local_hash_through_an_outage(
    tmp_path, cache, sentences, s3_server, bucket, kind
):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    (folder := tmp_path / "data").mkdir()
    size = 0
    for number in range(16):
        lines = [english for english, _ in sentences["train"][60 * number :][:60]]
        ids = [each for line in lines for each in (*tokenizer(line)["input_ids"], 50256)]
        size, file = size + 2 * len(ids), folder / f"{number:02}.{kind}"
        if kind == "bin":
            np.array(ids, np.uint16).tofile(file)
        else:
            pyarrow.parquet.write_table(pyarrow.table({"text": lines}), file)
        s3_server.client().pipe_file(f"{bucket}/{file.name}", file.read_bytes())
    settings = ["experiment=pretrain_small", "data.val=null", "train.exact=true"]
    settings += ["batch.shard_window=2", "cluster.threads=1"]
    local = train(tmp_path / "local", *settings, f"data.train.path={folder}", **LONG)
    settings += [f"data.train.path='{bucket}'", f"loader.cache_gb={size / 4e9}"]
    with Job(command(*settings, f"run.dir={tmp_path}/run", ranks=2)) as job:
        job.until("step 1/")
        s3_server.set_mode("down")
        back = time.monotonic() + 10
        job.until(lambda: time.monotonic() > back)
        assert job.process.poll() is None
        s3_server.set_mode("")
        result = job.wait()
    assert result.status == 0 and Run(tmp_path / "run").sha == local.sha, result.output
    assert 0 < ShardCache(cache / "remote", 0).held_bytes() <= size / 4
