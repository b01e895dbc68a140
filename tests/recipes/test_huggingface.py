"""transformers models. These tests download distilgpt2 once."""

import pytest
import torch
import transformers
from harness import hvdtrain

import hvdtrain as package
from hvdtrain.recipes.huggingface import HuggingFace, Text

GPT = "distilbert/distilgpt2"
TINY = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("kind", "config", "counted"),
    [
        ("causal_lm", transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=1), 9),
        (
            "BartForCausalLM",
            transformers.BartConfig(vocab_size=30, d_model=16, decoder_layers=1, encoder_layers=1),
            12,
        ),
        ("masked_lm", transformers.BertConfig(**TINY), 12),
        ("AutoModelForTokenClassification", transformers.BertConfig(**TINY, num_labels=30), 12),
        (
            "seq2seq",
            transformers.T5Config(vocab_size=30, d_model=8, num_layers=1, decoder_start_token_id=0),
            12,
        ),
        ("classification", transformers.BertConfig(**TINY, num_labels=30), 3),
    ],
)
def test_mean_loss_becomes_a_sum_that_adds_up_over_microbatches(tmp_path, kind, config, counted):
    from hvdtrain.recipes.huggingface.library import model_class

    loader = model_class(kind)
    getattr(loader, "from_config", loader)(config).save_pretrained(tmp_path)
    task, ids = HuggingFace(str(tmp_path), kind).eval(), torch.randint(3, 30, (3, 6))
    labels = ids.masked_fill(torch.arange(6) >= torch.tensor([[6], [2], [4]]), -100)
    batch = {"input_ids": ids, "labels": ids[:, 0] if kind == "classification" else labels}
    parts = [task.loss({k: v[rows] for k, v in batch.items()}) for rows in ([0], [1, 2])]
    losses, counts = zip(*parts, strict=True)
    assert sum(counts) == counted
    torch.testing.assert_close(sum(losses) / counted, task.module(**batch).loss)
    if kind != "classification":
        assert task.loss({**batch, "labels": torch.full_like(ids, -100)}) == (0, 0)


def test_classifier_learns_named_labels_from_a_csv(tmp_path):
    tiny = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2Model(tiny).save_pretrained(tmp_path / "tiny")
    transformers.AutoTokenizer.from_pretrained(GPT).save_pretrained(tmp_path / "tiny")
    rows = "".join(
        f'"take {n}, {word}",{label}\n'
        for n in range(8)
        for word, label in (("yes", "pro"), ("no", "con"))
    )
    (tmp_path / "rows.csv").write_text(f"Text,Label\n{rows}")
    settings = ["model=huggingface", "data=text", "optim=adam", f"model.name={tmp_path}/tiny"]
    settings += ["model.kind=classification", "model.checkpointing=true", "optim.lr=0.03"]
    settings += [f"data.{split}.path={tmp_path}/rows.csv" for split in ("train", "val")]
    summary = package.train(
        {"run.dir": tmp_path / "run", "cluster.threads": 1},
        [*settings, "checkpoint.every_steps=99"],
    )
    assert summary["val"]["accuracy"] == 1
    said = hvdtrain("predict", tmp_path / "run", stdin=b"take 3, no\ntake 11, yes\n")
    assert [line.split("\t")[0] for line in said.stdout.splitlines()] == ["con", "pro"], said.output


def test_text_keeps_the_end_token_and_cuts_long_lines(tmp_path):
    (tmp_path / "a.txt").write_text("one two\n\n" + "word " * 20)
    data = Text(str(tmp_path / "a.txt"), GPT, max_length=5)
    batch = data.collate([data[0], data[1]])
    assert batch["labels"][0].tolist() == [505, 734, 50256, -100, -100]
    assert data.sizes.tolist() == [[3], [5]] and data.example_name(1).endswith("a.txt:3")


@pytest.mark.parametrize("size", [1, 8])
def test_a_left_padding_tokenizer_gives_distilgpt2_the_same_loss_at_any_batch_size(
    shared, tmp_path, size
):
    file = str(shared("../cases/lines.txt"))
    transformers.AutoTokenizer.from_pretrained(GPT, padding_side="left").save_pretrained(tmp_path)
    data, task = Text(file, str(tmp_path)), HuggingFace(GPT).eval()
    examples = [data[index] for index in range(len(data))]
    with torch.no_grad():
        parts = [task.loss(data.collate(examples[n : n + size])) for n in range(0, len(data), size)]
    loss, count = map(sum, zip(*parts, strict=True))
    assert float(loss / count) == pytest.approx(5.409, abs=1e-3)
