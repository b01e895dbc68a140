"""The language recipes, against transformers and peft in plain loops."""

import copy
import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import tiny_chats as tiny
import tiny_transformers
import torch
import transformers
from blockwise import COMPILED, seen
from harness import TESTS, Run, execute, hvdtrain, train
from safetensors.torch import load_file, save_file

import hvdtrain as library
from hvdtrain import Hook, UsageError
from hvdtrain.config.schema import Config
from hvdtrain.monitor.diagnosis import Diagnoser
from hvdtrain.monitor.meter import Meter
from hvdtrain.monitor.peak_flops import peak_flops
from hvdtrain.recipes.language import Chat, LanguageModel, Pretraining, attention, scoring

pytestmark = pytest.mark.usefixtures("cache")

STEADY = ["train.precision=fp32", "schedule.shape=constant", "schedule.warmup=0", "optim.lr=0.01"]
IN_ORDER = ["batch.max_tokens=null", "batch.size=2", "batch.per_step=2", "batch.shuffle=false"]
EXACT = ["train.exact=true", "optim.fused=false", "batch.max_tokens=128", "batch.per_step=3"]
EXACT += ["train.max_steps=4", "optim.lr=0.01", "eval.every_steps=4"]
LORA = ["model.lora.r=2", "model.lora.target_modules=all-linear"]


@pytest.fixture
def recipe(tmp_path):
    """Return a function that gives an experiment's settings, for a tiny model and its data."""
    tiny.save(tmp_path / "base", hidden_size=32, intermediate_size=64)
    tiny.write(tmp_path / "sft.jsonl", [{"messages": tiny.chat(n)} for n in range(20)])
    tiny.write(tmp_path / "dpo.jsonl", map(tiny.pair, range(20)))

    def settings(experiment):
        paths = [
            f"data.{split}.path={tmp_path}/{experiment[:3]}.jsonl" for split in ("train", "val")
        ]
        return [
            f"experiment={experiment}",
            f"model.name={tmp_path}/base",
            *paths,
            "model.generation={max_new_tokens:4,min_new_tokens:2}",
        ]

    return settings


def log_probs(model, tokenizer, messages, first=0):
    """Return those of the assistant's tokens, as transformers gives them for this chat alone."""
    ids, labels = [], []
    for number, message in enumerate(messages):
        head, body = tokenizer(
            [f"<turn>{message['role']}\n", f"{message['content']}<end>\n"]
        ).input_ids
        is_trained = message["role"] == "assistant" and number >= first
        ids, labels = ids + head + body, labels + [False] * len(head) + [is_trained] * len(body)
    rows = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    return rows[range(len(rows)), ids[1:]][torch.tensor(labels[1:])]


def loaded(folder, loader=transformers.AutoModelForCausalLM):
    return loader.from_pretrained(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)


def exported(run, *flags):
    folder = run.path.with_name(f"{run.path.name}-export{len(flags)}")
    result = hvdtrain("export", run.path, folder, *flags)
    assert result.status == 0, result.output
    return folder


def validation_loss(model, tokenizer):
    return -torch.cat([log_probs(model, tokenizer, tiny.chat(n)) for n in range(20)]).mean().item()


FAMILIES = {
    "llama": {"num_key_value_heads": 1},
    "gpt2": {},
    "mixtral": {"sliding_window": 5},
    "gemma2": {
        "sliding_window": 5,
        "final_logit_softcapping": 0.5,
        "attn_logit_softcapping": None,
        "head_dim": 4,
    },
    "cohere": {},
    "granite": {"logits_scaling": 3.0},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_and_padded_rows_give_each_examples_own_loss_and_gradient(
    tmp_path, family, monkeypatch, said
):
    monkeypatch.setattr(scoring, "CHUNK", 7)
    monkeypatch.setitem(attention._SHARED, "cpu", 48)
    shapes = tiny_transformers._SHAPES
    monkeypatch.setitem(
        shapes, family, shapes.get(family, {**shapes["llama"], "num_key_value_heads": 2})
    )
    model = tiny.save(tmp_path, family, **FAMILIES[family])
    chats, tokenizer = list(map(tiny.chat, range(7))), loaded(tmp_path)[1]
    expected = torch.cat([log_probs(model, tokenizer, each) for each in chats])
    (-expected.sum()).backward()
    path = tiny.write(tmp_path / "a.jsonl", [{"messages": each} for each in chats])
    for pack in (True, False):
        task = LanguageModel(str(tmp_path), dropout=0.0, checkpointing=pack).train()
        widths = []
        task.model.lm_head.register_forward_hook(
            lambda *call, w=widths: w.append(call[2][..., 0].numel())
        )
        loss, count = task.loss(tiny_transformers.whole(Chat(path, str(tmp_path), pack=pack)))
        loss.backward()
        assert count == len(expected) and loss.item() == pytest.approx(
            -expected.sum().item(), rel=1e-6
        )
        gradients = [
            {n: p.grad for n, p in each.named_parameters()} for each in (task.model, model)
        ]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
        assert max(widths) <= 12 and "held at once" not in said.text


@pytest.mark.parametrize("family", ["mamba", "bloom"])
def test_a_model_whose_examples_would_see_each_other_trains_only_unpacked(
    tmp_path, family, monkeypatch
):
    monkeypatch.setitem(tiny_transformers._SHAPES, family, {"hidden_size": 8, "n_head": 2})
    model, tokenizer = tiny.save(tmp_path, family), loaded(tmp_path)[1]
    path = tiny.write(tmp_path / "a.jsonl", [{"messages": tiny.chat(n)} for n in range(20)])
    task, batches = (
        LanguageModel(str(tmp_path)),
        [tiny_transformers.whole(Chat(path, str(tmp_path), pack=p)) for p in (True, False)],
    )
    with pytest.raises(UsageError, match=r"data\.train\.pack=false"):
        task.loss(batches[0])
    with pytest.raises(UsageError), torch.autocast("cpu", torch.bfloat16):
        LanguageModel(str(tmp_path), from_config={"initializer_range": 0.02}).loss(batches[0])
    loss, count = task.loss(batches[1])
    assert loss.item() / count == pytest.approx(validation_loss(model, tokenizer), rel=1e-5)


def test_logits_that_a_model_changes_in_an_unknown_way_are_taken_whole(tmp_path, recipe, said):
    task, (model, tokenizer) = LanguageModel(f"{tmp_path}/base"), loaded(tmp_path / "base")
    for each in (task.model, model):
        each.register_forward_hook(lambda *call: setattr(call[2], "logits", call[2].logits.sin()))
    loss, count = task.loss(
        tiny_transformers.whole(Chat(f"{tmp_path}/sft.jsonl", f"{tmp_path}/base"))
    )
    assert loss.item() / count == pytest.approx(validation_loss(model, tokenizer), rel=1e-5)
    assert "held at once" in said.text


@pytest.mark.parametrize("experiment", ["sft", "dpo"])
def test_two_ranks_match_a_plain_loop_at_the_rate_that_was_typed(tmp_path, recipe, experiment):
    settings = [*recipe(experiment), *STEADY, *IN_ORDER, "train.epochs=1", "log.every_steps=1"]
    run = train(tmp_path / "run", *settings, ranks=2)
    model, tokenizer = loaded(tmp_path / "base")
    reference, losses = copy.deepcopy(model), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)

    def reward(pair, name):
        chat = pair["prompt"] + pair[name], len(pair["prompt"])
        return (
            0.1
            * (log_probs(model, tokenizer, *chat) - log_probs(reference, tokenizer, *chat)).sum()
        )

    for numbers in torch.arange(20).view(5, 4).tolist():
        if experiment == "sft":
            loss = -torch.cat([log_probs(model, tokenizer, tiny.chat(n)) for n in numbers]).mean()
        else:
            margins = [reward(p, "chosen") - reward(p, "rejected") for p in map(tiny.pair, numbers)]
            loss = -torch.stack(margins).sigmoid().log().mean()
        losses.append(loss.item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
    assert [line["loss"] for line in run.steps] == pytest.approx(losses, abs=1e-4)
    assert "Warning" not in run.result.output
    scores = json.loads(hvdtrain("eval", run.path).stdout)
    assert scores == pytest.approx(run.summary["val"], rel=1e-5)


CASES = {
    "sft": ("sft", ["model.checkpointing=true", "model.samples=2"], "weights"),
    "lora": ("sft_lora", [*LORA, "model.lora.lora_dropout=0.1", "train.ema_decay=0.9"], "weights"),
    "lora on bf16": ("sft_lora", [*LORA, "model.options.dtype=bfloat16"], "weights"),
    "lora, optimizer": ("sft_lora", LORA, "optimizer"),
    "dpo": ("dpo", [], "weights"),
    "dpo with lora": ("dpo", LORA, "weights"),
}


@pytest.mark.parametrize("case", CASES)
def test_one_result_on_any_ranks_sharded_or_not_and_across_a_resume(tmp_path, recipe, case):
    experiment, more, level = CASES[case]
    settings = [*recipe(experiment), *EXACT, *more]
    whole = train(tmp_path / "whole", *settings)
    train(tmp_path / "run", *settings, f"train.shard={level}", "train.stop_after=1", ranks=3)
    train(tmp_path / "run", *settings, "train.stop_after=2", ranks=2)
    run = train(tmp_path / "run", *settings, f"train.shard={level}", ranks=2)
    assert run.sha == whole.sha and run.summary["val"] == pytest.approx(whole.summary["val"])
    assert ("lora" in case) == all("lora_" in name for name in run.weights)
    assert experiment != "dpo" or round(run.steps[0]["loss"], 4) == 0.6931
    files = [sorted(exported(each).glob("*model.safetensors"))[0] for each in (run, whole)]
    torch.testing.assert_close(*map(load_file, files), rtol=0, atol=0)


def test_the_base_under_the_adapter_is_the_reference_that_is_computed_once(tmp_path, recipe):
    settings = [*recipe("dpo"), *EXACT, *LORA, "log.every_steps=1"]
    runs = [train(tmp_path / way, *settings, f"model.reference={way}") for way in ("base", "once")]
    under, once = ([line["loss"] for line in run.steps] for run in runs)
    assert under == pytest.approx(once, abs=1e-5) and under[-1] < 0.69
    assert ["Running the reference" in run.result.output for run in runs] == [False, True]


def test_a_new_set_gets_its_reference_from_the_starting_weights(tmp_path, recipe):
    run = train(tmp_path / "run", *recipe("dpo"), *EXACT)
    other = "data.val.path=" + tiny.write(
        tmp_path / "other.jsonl", map(tiny.pair, range(19, -1, -1))
    )
    scores = json.loads(hvdtrain("eval", run.path, other).stdout)
    assert scores == pytest.approx(run.summary["val"], rel=1e-4) and scores["loss"] < 0.6
    hvdtrain("eval", exported(run)).refused("run folder instead of the export")
    tiny.save(tmp_path / "base", hidden_size=32, intermediate_size=64, initializer_range=0.1)
    assert json.loads(hvdtrain("eval", run.path).stdout) == run.summary["val"]
    hvdtrain("eval", run.path, other).refused("must score data.val with the weights")


@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_layer_is_merged_into_that_one_alone(tmp_path, recipe, layer):
    tiny.save(tmp_path / "base", tie_word_embeddings=True)
    targets = f"model.lora.target_modules=[q_proj,{layer}]"
    run = train(tmp_path / "run", *recipe("sft_lora"), *EXACT, *STEADY, targets)
    merged = validation_loss(*loaded(exported(run, "--merge")))
    assert merged == pytest.approx(run.summary["val"]["loss"], rel=1e-5)


def test_an_adapter_goes_on_only_at_its_own_scale_and_the_batch_may_grow(tmp_path, recipe):
    settings = [*recipe("sft_lora"), "batch.max_tokens=128", "train.max_steps=2"]
    train(tmp_path / "run", *settings, "batch.total=128", "train.stop_after=1")
    assert (
        "from 1 to 2 microbatches"
        in train(tmp_path / "run", *settings, "batch.total=256").result.output
    )
    more = [
        "model.lora.r=16",
        "model.lora.target_modules=all-linear",
        f"train.init_from={tmp_path}/run",
    ]
    hvdtrain(*recipe("dpo"), *more, f"run.dir={tmp_path}/dpo").refused("model.lora.lora_alpha=32")


def test_predict_reads_a_chat_in_a_table_as_training_does(tmp_path, recipe):
    (file := tmp_path / "a.tsv").write_text(f"messages\n{json.dumps(tiny.chat(1))}\n")
    task = LanguageModel(f"{tmp_path}/base", chat={"template": tiny.TEMPLATE})
    asked = loaded(tmp_path / "base")[1].apply_chat_template(
        tiny.chat(1)[:-1], add_generation_prompt=True
    )
    assert task.inputs([str(file)])[0] == asked["input_ids"]


def test_a_new_model_takes_the_size_and_special_tokens_of_another_tokenizer(tmp_path, recipe):
    tiny_transformers.save(
        tmp_path / "other", "llama", "causal_lm", eos_token_id=9, vocab_size=9000
    )
    text_data = Chat(f"{tmp_path}/sft.jsonl", f"{tmp_path}/base").metadata()["text_data"]
    model = LanguageModel(f"{tmp_path}/other", from_config=True, text_data=text_data).model
    assert (model.config.vocab_size, model.generation_config.eos_token_id) == (text_data["ids"], 2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_is_saved_alone_and_exports_for_peft_or_merged(tmp_path, recipe, dtype):
    settings = [*recipe("sft_lora"), *STEADY, "batch.max_tokens=256", "batch.per_step=1"]
    settings += ["train.epochs=10", "eval.every_steps=99", "checkpoint.every_steps=99"]
    run = train(tmp_path / "run", *settings, f"model.options.dtype={dtype}", "model.samples=2")
    adapter, merged = exported(run), exported(run, "--merge")
    size = sum(file.stat().st_size for file in run.checkpoints[-1].iterdir())
    assert size < 5 * (adapter / "adapter_model.safetensors").stat().st_size
    assert json.loads((run.checkpoints[-1] / "manifest.json").read_text())["format"] == 2
    loss = pytest.approx(run.summary["val"]["loss"], rel=1e-5 if dtype == "float32" else 1e-2)
    assert validation_loss(*loaded(adapter, peft.AutoPeftModelForCausalLM)) == loss
    assert validation_loss(*loaded(tmp_path / "base")) > run.summary["val"]["loss"] + 0.5
    assert json.loads(hvdtrain("eval", adapter).stdout)["loss"] == loss
    again = train(
        tmp_path / "again",
        *settings,
        f"model.options.dtype={dtype}",
        f"train.init_from={adapter}",
        "optim.lr=0",
        "train.max_steps=1",
    )
    assert again.sha == run.sha

    (prompts := tmp_path / "prompts.txt").write_text("calm\nbreezy storm\n")
    said = hvdtrain("predict", run.path, prompts).stdout
    shutil.rmtree(tmp_path / "base")
    model, tokenizer = loaded(merged)
    assert validation_loss(model, tokenizer) == loss
    assert json.loads(hvdtrain("eval", merged).stdout)["loss"] == loss
    if dtype == "float32":
        asked = tokenizer.apply_chat_template(
            tiny.chat(0)[:1], add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**asked, max_new_tokens=4, min_new_tokens=2)[
            0, asked["input_ids"].shape[1] :
        ]
        answer = tokenizer.decode(new, skip_special_tokens=True)
        assert said.splitlines()[0] == answer.replace("\n", "\\n") != ""
        assert (
            f"### Generated\n{answer}\n\n## Example 2"
            in (run.path / "eval/samples.txt").read_text()
        )


def test_a_changed_base_is_refused_wherever_it_is_needed(tmp_path, recipe):
    settings = [*recipe("sft_lora"), *EXACT]
    run = train(tmp_path / "run", *settings, "train.stop_after=1")
    adapter, weights = exported(run), load_file(file := tmp_path / "base/model.safetensors")
    row = weights["model.layers.1.mlp.up_proj.weight"][-1]
    row[:2] = row[:2].flip(0)  # which a plain sum would not notice
    save_file(weights, file, {"format": "pt"})
    for ranks, words in [
        (None, [*settings, f"run.dir={run.path}"]),
        (2, [*settings, f"run.dir={run.path}", "train.shard=weights"]),
        (None, [*settings, f"run.dir={tmp_path}/new", f"train.init_from={run.path}"]),
        (None, ["export", run.path, tmp_path / "export"]),
        (None, ["eval", adapter]),
    ]:
        hvdtrain(*words, ranks=ranks).refused(f"{tmp_path}/base", "layers.1.mlp.up_proj")


class Thaw(Hook):
    def on_step(self, run, metrics):
        run.task.model.model.norm.weight.requires_grad_(True)


def test_a_weight_that_is_thawed_is_saved_from_then_on(tmp_path, recipe):
    settings = [*recipe("sft_lora"), *EXACT, "hooks.thaw._target_=test_language_models.Thaw"]
    train(tmp_path / "run", *settings, "train.stop_after=3")
    run = train(tmp_path / "run", *settings)
    assert [name for name in run.weights if "lora_" not in name] == ["model.norm.weight"]
    assert run.sha == train(tmp_path / "whole", *settings, "model.save_frozen=true").sha
    assert "lm_head.weight" in Run(tmp_path / "whole").weights


def test_a_classifiers_new_head_is_trained_beside_its_adapter(tmp_path):
    tiny_transformers.save(tmp_path / "base", "bert", "masked_lm")
    (tmp_path / "a.csv").write_text("text,label\n" + "calm day,a\nice storm,b\n" * 4)
    settings = ["model=huggingface", "data=text", "model.kind=classification", *LORA, "optim=adamw"]
    settings += [
        f"model.name={tmp_path}/base",
        *(f"data.{s}.path={tmp_path}/a.csv" for s in ("train", "val")),
    ]
    run = train(tmp_path / "run", *settings, "train.epochs=9", "optim.lr=0.03")
    loader = peft.AutoPeftModelForSequenceClassification
    for model, tokenizer in (
        loaded(exported(run), loader),
        loaded(exported(run, "--merge"), transformers.AutoModelForSequenceClassification),
    ):
        loss = model(
            **tokenizer(["calm day", "ice storm"], return_tensors="pt"), labels=torch.tensor([0, 1])
        ).loss
        assert loss.item() == pytest.approx(run.summary["val"]["loss"], rel=1e-3)


def pretraining(folder, family="gpt2"):
    tiny.save(folder / "base", family, initializer_range=0.02)
    for name, words in (("a", tiny.WORDS[:6]), ("b", tiny.WORDS[6:])):
        (folder / f"{name}.txt").write_text(
            "".join(" ".join(words[n % 5 :]) + "\n" for n in range(60))
        )
    sources = f"{{a:{{weight:3,path:{folder}/a.txt}},b:{{weight:1,path:{folder}/b.txt}}}}"
    settings = ["experiment=pretrain_small", f"model.name={folder}/base", "data=token_mixture"]
    settings += [
        f"data.train.sources={sources}",
        f"data.val.path={folder}/b.txt",
        "data.train.block=16",
    ]
    shape = "model.from_config={num_hidden_layers:2,hidden_size:16,num_attention_heads:2}"
    return [
        *settings,
        shape,
        "data.train.max_length=16",
        *EXACT,
        "batch.max_tokens=32",
        "train.max_steps=7",
    ]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_pretraining_on_a_mixture_has_one_result_and_exports_what_it_learnt(tmp_path, family):
    settings = pretraining(tmp_path, family)
    whole = train(tmp_path / "whole", *settings)
    first = train(tmp_path / "run", *settings, "train.shard=weights", "train.stop_after=2", ranks=3)
    run = train(tmp_path / "run", *settings, ranks=2)
    assert run.sha == whole.sha and "Warning" not in first.result.output + whole.result.output
    assert "a: 12 of its" in run.result.output and "b: 4 of its" in run.result.output
    scores, speed = whole.summary["val"], whole.summary["speed"]
    assert whole.steps[0]["loss"] == pytest.approx(torch.tensor(330.0).log().item(), rel=0.03)
    assert (
        scores["perplexity"] == pytest.approx(torch.tensor(scores["loss"]).exp().item())
        and scores["perplexity"] < 300
    )
    assert speed["flops_per_second"] > speed["tokens_per_second"] > 0
    assert json.loads(hvdtrain("eval", folder := exported(run)).stdout) == pytest.approx(scores)
    assert loaded(folder)[0].config.hidden_size == 16


def test_compiled_blocks_need_few_graphs_however_the_rows_are_packed(tmp_path, recipe):
    settings = [*recipe("sft"), *STEADY, "data.val=null", "data.train.pack=true"]
    settings += ["model.checkpointing=true"]
    settings += ["batch.max_tokens=200", "batch.per_step=1", "train.max_steps=10", "optim=sgd"]
    plain = train(tmp_path / "plain", *settings)
    compiled = train(tmp_path / "compiled", *settings, *COMPILED)
    assert seen(compiled)["graphs"] <= 3 and seen(compiled)["step 10"].count("backward") == 2
    torch.testing.assert_close(compiled.weights, plain.weights, rtol=1e-3, atol=1e-4)


def test_flops_are_counted_as_torch_counts_them(tmp_path, recipe):
    from torch.utils.flop_counter import FlopCounterMode

    task = Pretraining(f"{tmp_path}/base", options={"attn_implementation": "eager"})
    with FlopCounterMode(display=False) as counter:
        task.model(torch.zeros(1, 50, dtype=torch.long)).logits.sum().backward()
    assert task.training_flops(50) == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100 MIG 1g.5gb", None),
    ],
)
def test_the_peak_is_that_of_all_gpus_if_each_is_known(name, teraflops):
    ranks = [{"gpu": {"name": name, "uuid": uuid}} for uuid in "aab"]
    assert peak_flops(ranks, "bf16") == (teraflops and 2e12 * teraflops)
    meter = Meter(
        Diagnoser(Config(), [{"host": "a"}], 1), "tokens", 9, 1e9, peak_flops(ranks, "bf16")
    )
    share = f"  {50 / teraflops:.1%} of peak FLOPs" if teraflops else ""
    assert meter.describe_rate(1e5) == f"  100,000 tokens/s{share}"
    assert peak_flops(ranks, "fp32") is peak_flops([{"gpu": None}], "bf16") is None


@pytest.mark.timeout(900)
def test_the_recipes_end_with_the_cpus_weights_on_a_gpu(tmp_path, recipe, standin_gpus):
    runs = {"lora": [*recipe("sft_lora"), *LORA, "model.samples=1", "train.shard=weights"]}
    runs |= {"dpo": recipe("dpo"), "pretrain": pretraining(tmp_path / "pretrain")}
    common = [*EXACT, "cluster.threads=1", "train.precision=fp32", "loader.workers=0"]
    common += ["batch.per_step=2", "train.max_steps=2", "model.generation.max_new_tokens=2"]
    (prompts := tmp_path / "prompts.txt").write_text("calm day\n")
    plans = [
        [f"{tmp_path}/{n}", [*each, *common], [str(prompts)], None] for n, each in runs.items()
    ]
    words = ["horovodrun", "-np", 2, sys.executable, "lifecycle.py", json.dumps(plans)]
    result = execute(words, 800)
    assert result.status == 0 and result.output.count("each: Stand-in") == 12, result.output
    for folder, settings, _, _ in plans:
        cpu = library.train({"run.dir": f"{folder}/cpu"}, [*settings, "cluster.device=cpu"])
        assert Run(Path(folder, "run")).sha == cpu["weights_sha256"], folder


@pytest.mark.parametrize("experiment", ["sft_lora", "dpo"])
def test_check_and_plan_take_the_recipes(recipe, experiment):
    settings = [*recipe(experiment), "data.val=null", "batch.max_tokens=128"]
    assert "No findings" in (result := hvdtrain("check", *settings)).output, result.output
    planned = json.loads(hvdtrain("plan", "--json", *settings).stdout)
    assert planned["padding"] == 0 and planned["memory"]["activations"] > 0


@pytest.mark.parametrize(
    ("experiment", "words", "phrase"),
    [
        ("sft_lora", "model.lora.rank=4", "Did you mean r?"),
        (
            "sft_lora",
            "model.lora.target_modules=[q_proj,vproj]",
            "names vproj, which the model does not have",
        ),
        ("sft_lora", "model.lora.modules_to_save=head", "modules_to_save names head, which"),
        ("sft_lora", "model.lora.trainable_token_indices=[9999]", "model.lora does not fit"),
        ("sft_lora", "model.from_config=true", "Unset one"),
        ("sft", "model.from_config.hiden_size=4", "Did you mean hidden_size?"),
        ("sft", "model.from_config.vocab_size=9", "at least the tokenizer's"),
        ("sft", "model=huggingface", "set model=language_model"),
        ("sft", "batch.max_tokens=32", "over batch.max_tokens=32"),
        ("dpo", "model=language_model", "Set model=dpo"),
        ("dpo", "model.reference=base", "needs an adapter"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, recipe, experiment, words, phrase):
    hvdtrain(*recipe(experiment), *words.split(), f"run.dir={tmp_path}/run").refused(phrase)


def test_a_run_and_an_export_of_format_2_open(tmp_path):
    folder = shutil.copytree(TESTS / "released/lora-2", tmp_path / "sample")
    words = [
        f"{key}={folder}/base"
        for key in ("model.name", "data.train.tokenizer", "data.val.tokenizer")
    ]
    old = Run(folder / "run")
    scores = json.loads(
        hvdtrain("eval", folder / "export", *words, f"data.val.path={folder}/chats.jsonl").stdout
    )
    assert scores == pytest.approx(old.summary["val"], rel=1e-5)
    words += [f"data.{split}.path={folder}/chats.jsonl" for split in ("train", "val")]
    words += [
        "--config-path",
        TESTS / "released/lora-2/run",
        "train.stop_after=null",
        "run.allow_changes=[model.name]",
    ]
    assert "resumes after step 2" in train(old.path, *words).result.stdout
    torch.testing.assert_close(old.weights, train(tmp_path / "new", *words).weights)
