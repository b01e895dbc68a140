"""Files, labels and tokenizers reach a transformers model rightly, or with a message."""

import json
import logging

import pytest
import torch
import transformers
from harness import hvdtrain, train
from tiny_transformers import (
    EOS,
    POSITIONS,
    VOCABULARY,
    WORDS,
    named,
    save,
    save_model,
    save_tokenizer,
    whole,
)

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import HuggingFace, Text

LEVELS = {"calm": "low", "breezy": "medium", "storm": "high"}


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hvdtrain"), "propagate", True)
    caplog.set_level(logging.INFO, "hvdtrain")
    return caplog


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


@pytest.fixture(scope="module")
def levels(tmp_path_factory):
    """A classifier that has learnt low, medium and high, in that order."""
    folder = tmp_path_factory.mktemp("levels")
    model = save(folder, "gpt2", "classification", **named(*LEVELS.values()))
    ids = torch.tensor([[VOCABULARY.index(word)] for word in LEVELS])
    with torch.no_grad():
        states = model.transformer(ids).last_hidden_state[:, 0]
        model.score.weight.copy_(5 * torch.linalg.pinv(states).T)
    model.save_pretrained(folder)
    return str(folder)


def write(path, text):
    path.write_text(text, encoding="utf-8")
    return str(path)


def table(folder, labels, texts=WORDS):
    rows = "".join(f'{text},"{label}"\n' for text, label in zip(texts, labels, strict=False))
    return write(folder / "rows.csv", f"text,label\n{rows}")


def labels_of(data):
    return [data[index]["labels"] for index in range(len(data))]


def task_for(data, name, kind="classification", **options):
    task = HuggingFace(name, kind, **{**data.metadata(), **options})
    task.parameter_groups()  # as training does
    return task.eval()


def predicted(task, data):
    return [result["label"] for result in task.predict(whole(data))]


def settings(model, kind, file, *more):
    words = ["model=huggingface", "data=text", f"model.name={model}", f"model.kind={kind}"]
    return [*words, f"data.train.path={file}", f"data.val.path={file}", *more]


def test_a_trained_classifier_keeps_its_own_order_of_labels(tmp_path, levels):
    file = table(tmp_path, LEVELS.values())
    run = train(tmp_path / "run", *settings(levels, "classification", file, "optim.lr=1e-9"))
    assert run.summary["val"]["accuracy"] == 1
    assert "3 classes" in run.result.output and "low (1), medium (1), high (1)" in run.result.output
    assert "Warning" not in run.result.output
    assert hvdtrain("export", run.path, tmp_path / "export").status == 0
    config = transformers.AutoConfig.from_pretrained(tmp_path / "export")
    assert config.id2label == {0: "low", 1: "medium", 2: "high"}
    answers = hvdtrain("predict", tmp_path / "export", file).stdout  # its header is no example
    assert [line.split("\t")[0] for line in answers.splitlines()] == ["low", "medium", "high"]


@pytest.mark.parametrize(
    ("labels", "classes", "answers", "message"),
    [
        (["Low", "MEDIUM", "high"], None, ["low", "medium", "high"], ""),
        (["low", "medium"], None, ["low", "medium"], "high (0)"),
        (["low", "medium", "high"], ["high", "low", "medium"], ["low", "medium", "high"], ""),
        ([0, 1, 2], None, ["0", "1", "2"], "0 = low, 1 = medium, 2 = high"),
        ([1, 2, 3], None, ["1", "2", "3"], "by their order: 1 = low"),
        (["low", "medium", "gale"], None, ["low", "medium"], "new outputs for 1 class: gale"),
    ],
)
def test_a_trained_head_keeps_what_it_knows_of_each_class(
    tmp_path, levels, said, labels, classes, answers, message
):
    data = Text(table(tmp_path, labels), levels, "classification", classes=classes)
    task = task_for(data, levels)
    assert predicted(task, data)[: len(answers)] == answers
    assert [task.model.config.id2label[n] for n in labels_of(data)][: len(answers)] == answers
    assert message in said.text


def test_a_head_keeps_its_classes_when_the_tokenizer_comes_from_elsewhere(
    tmp_path, levels, tokenizer
):
    data = Text(table(tmp_path, LEVELS.values()), tokenizer, "classification")
    task = task_for(data, levels)
    assert task.model(**whole(data)).logits.argmax(1).tolist() == labels_of(data)
    assert predicted(task, data) == ["low", "medium", "high"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["yes", "no"]}, "model.classes gives the classes yes, no"),
        ({"options": {"id2label": {0: "yes", 1: "no"}}}, "model.options.id2label gives"),
        ({"options": {"label2id": {"yes": 0, "no": 1}}}, "model.options.label2id gives"),
        ({"options": {"num_labels": 1}}, "num_labels is 1, but the data needs 2"),
        ({"options": {"problem_type": "regression"}}, "gives each example one class"),
        ({"options": {"hiden_size": 8}}, "hiden_size.*\nRemove it from model.options"),
        ({"kind": "masked_lm"}, "model.kind is masked_lm, but data.train.kind is classification"),
    ],
)
def test_model_keys_that_contradict_the_data_are_refused(tmp_path, options, message):
    save(tmp_path, "bert", "masked_lm")
    data = Text(table(tmp_path, ["yes", "no"]), str(tmp_path), "classification")
    with pytest.raises(UsageError, match=message):
        task_for(data, str(tmp_path), **options)


def test_an_encoder_is_refused_as_a_causal_language_model(tmp_path):
    save(tmp_path, "bert", "masked_lm")
    with pytest.raises(UsageError, match="would see the tokens that it is to predict"):
        HuggingFace(str(tmp_path))
    assert HuggingFace(str(tmp_path), options={"is_decoder": True}).model.config.is_decoder


def test_labels_spelt_as_floats_are_two_classes_and_a_nan_row_is_reported(
    tmp_path, tokenizer, said
):
    rows = [{"text": "sun", "label": label} for label in (0.0, 1, float("nan"), 0, 1.0)]
    file = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    data = Text(file, tokenizer, "classification")
    assert data.metadata()["classes"] == ["0", "1"] and labels_of(data) == [0, 1, 0, 1]
    assert "for having no value in 'label': 1 line (3)" in said.text and "0 (2), 1 (2)" in said.text


@pytest.mark.parametrize(
    ("labels", "classes", "numbers", "message"),
    [
        (
            ["10", "+2", "2.0", "-1", "1e+1", "\u22121"],
            ["-1", "2", "10"],
            [2, 1, 1, 0, 2, 0],
            "'+2' = '2.0'",
        ),
        (["042", "42", "1E5", "42"], ["042", "42", "1E5"], [0, 1, 2, 1], "as codes"),
        (["02", "10", "01"], ["01", "02", "10"], [1, 2, 0], ""),
        (["1.0", "0.0"], ["0.0", "1.0"], [1, 0], ""),
        (["True", "1", "0", "False"], ["0", "1"], [1, 1, 0, 0], "'True' = '1'"),
        (["401.9", "250.00"] * 2, ["250.00", "401.9"], [1, 0] * 2, "is taken for a class"),
        (["1.1", "1.10"] * 2, ["1.1", "1.10"], [0, 1] * 2, "as codes"),
        (["ham", "Spam", "spam", "spam "], ["ham", "spam"], [0, 1, 1, 1], "'spam' = 'Spam'"),
        (["TRUE", "false", "N/A", "TRUE"], ["TRUE", "false"], [0, 1, 0], "1 line (4)"),
        (["1", "NA", "0", "None"], ["0", "1"], [1, 0], "2 lines (3, 5)"),
        (["0", "#DIV/0!", "1"], ["0", "1"], [0, 1], "1 line (3)"),
        (["no", "no", "yes", "yes", "yes."], ["no", "yes", "yes."], [0, 0, 1, 1, 2], "csv:6"),
        (["none", "some"], ["none", "some"], [0, 1], ""),
        (["11", "23", "35", "47", "59"], ["11", "23", "35", "47", "59"], [0, 1, 2, 3, 4], "scores"),
    ],
)
def test_spellings_of_a_label_are_one_class(
    tmp_path, tokenizer, said, labels, classes, numbers, message
):
    data = Text(table(tmp_path, labels), tokenizer, "classification")
    assert (data.metadata()["classes"], labels_of(data)) == (classes, numbers)
    assert message in said.text


def test_listed_classes_may_differ_in_spelling_alone(tmp_path, tokenizer):
    classes = ["a", "A", "nan", "1.1", "1.10"]
    data = Text(table(tmp_path, classes[::-1]), tokenizer, "classification", classes=classes)
    assert labels_of(data) == [4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("kind", "labels", "message"),
    [
        ("classification", [1, 3.5, 2], r"rows.csv:3 .*'3.5'.*model.kind=regression"),
        ("classification", ["1", "3,5"], r"rows.csv:3 .*'3,5'.*model.kind=regression"),
        ("classification", ["good", "Good"], "a classifier needs two"),
        ("regression", [1, "1,234"], r"rows.csv:3 .*'1,234'.*plain number"),
    ],
)
def test_scores_are_refused_as_classes_and_words_as_scores(
    tmp_path, tokenizer, kind, labels, message
):
    with pytest.raises(UsageError, match=message):
        Text(table(tmp_path, labels), tokenizer, kind)


def test_scores_are_learnt_by_regression(tmp_path):
    save(tmp_path, "gpt2", "causal_lm", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    file, scores = table(tmp_path, [0.25, 1.5, -1]), [0.25, 1.5, -1]
    more = [
        "optim.lr=0.01",
        "train.max_steps=60",
        "eval.every_steps=60",
        "checkpoint.every_steps=60",
    ]
    run = train(tmp_path / "run", *settings(tmp_path, "regression", file, *more))
    answers = hvdtrain("predict", run.path, file).stdout.split()
    assert list(map(float, answers)) == pytest.approx(scores, abs=0.1)


def test_a_multi_label_model_answers_with_every_likely_label(tmp_path):
    problem = {"problem_type": "multi_label_classification", **named("a", "b", "c")}
    model = save(tmp_path, "bert", "classification", **problem)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([0.9, 0.2, 0.6]).logit()
    model.save_pretrained(tmp_path)
    task = HuggingFace(str(tmp_path), "classification").eval()
    (answer,) = task.predict(whole(task.inputs([write(tmp_path / "a.txt", "sun")])))
    assert answer == {"labels": ["a", "c"], "probabilities": pytest.approx([0.9, 0.6])}


@pytest.mark.parametrize("column", ["text", "messages"])
def test_a_chat_file_is_refused_for_what_it_is(tmp_path, tokenizer, column):
    turns = [{"role": "user", "content": "sun"}, {"role": "assistant", "content": "fog"}]
    file = write(tmp_path / "talks.jsonl", json.dumps({"messages": turns}))
    with pytest.raises(UsageError, match=r"talks.jsonl holds chats.*experiment=sft"):
        Text(file, tokenizer, text=column)


@pytest.mark.parametrize("row", [{"text": ["sun"], "label": 1}, {"text": "sun", "label": {"a": 1}}])
def test_a_list_or_object_is_not_taken_for_its_python_repr(tmp_path, tokenizer, row):
    with pytest.raises(UsageError, match=r"line 1, has (a list|an object) in"):
        Text(write(tmp_path / "a.jsonl", json.dumps(row)), tokenizer, "classification")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": "label"}, "data.train.target=label has no use with causal_lm"),
        ({"kind": "masked_lm", "target": "label"}, "no use with masked_lm"),
        ({"kind": "regression", "classes": ["0", "1"]}, "data.train.classes has no use"),
        ({"kind": "classification", "classes": "01"}, "must list two or more"),
        ({"kind": "classification", "text": "label"}, "are both label"),
        ({"max_length": 0}, "data.train.max_length is 0"),
    ],
)
def test_a_data_key_that_would_be_ignored_is_refused(tmp_path, tokenizer, keys, message):
    with pytest.raises(UsageError, match=message):
        Text(table(tmp_path, [0, 1]), tokenizer, **keys)


def test_keys_that_have_no_effect_on_a_file_or_model_are_reported(tmp_path, levels, said):
    Text(write(tmp_path / "a.txt", "sun"), levels, text="sentence")
    HuggingFace(levels, "classification", generation={"num_beams": 2})
    assert (
        "a.txt has no column sentence" in said.text
        and "model.generation has no effect" in said.text
    )


def test_generation_obeys_max_length_and_gives_every_sequence_asked_for(tmp_path):
    save(tmp_path, "gpt2", "causal_lm")
    special = {"suppress_tokens": list(range(VOCABULARY.index(WORDS[0])))}
    generation = {"max_length": 4, "num_beams": 2, "num_return_sequences": 2, **special}
    task = HuggingFace(str(tmp_path), generation=generation).eval()
    answers = task.predict(whole(task.inputs([write(tmp_path / "a.txt", "sun\nfog rain")])))
    assert [[len(text.split()) for text in texts] for texts in answers] == [[4, 4], [4, 4]]


def test_a_pad_token_added_to_the_tokenizer_alone_resizes_the_embeddings(tmp_path):
    save_model(tmp_path, "gpt2", "causal_lm", pad_token_id=None)
    save_tokenizer(tmp_path, pad="[PAD]")
    file = write(tmp_path / "a.txt", "sun\nfog rain day\n")
    run = train(tmp_path / "run", *settings(tmp_path, "causal_lm", file))
    rows = len(VOCABULARY)
    assert f"resized from {rows} to {rows + 1} rows" in run.result.output
    assert hvdtrain("export", run.path, tmp_path / "export").status == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert exported(torch.tensor([[rows]])).logits.shape == (1, 1, rows + 1)


def test_weights_that_were_trained_without_an_added_token_still_load(tmp_path):
    model = save_model(tmp_path, "gpt2", "causal_lm")
    save_tokenizer(tmp_path, pad="[PAD]")
    task, ids = HuggingFace(str(tmp_path)).eval(), torch.tensor([[5, 6]])
    task.load_state_dict(model.state_dict())
    torch.testing.assert_close(task(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("family", "kind", "length"),
    [
        ("gpt2", "causal_lm", POSITIONS),
        ("roberta", "masked_lm", POSITIONS),
        ("bart", "seq2seq", POSITIONS),
        ("llama", "causal_lm", 25),  # rotary positions have no end
    ],
)
def test_a_line_beyond_the_models_positions_is_cut_and_reported(
    tmp_path, said, family, kind, length
):
    save(tmp_path, family, kind)
    long = " ".join(WORDS * 2)
    data = Text(write(tmp_path / "a.csv", f"text,target\n{long},{long}\n"), str(tmp_path), kind)
    assert set(data.sizes[0]) == {length}
    assert task_for(data, str(tmp_path), kind).loss(whole(data))[0].isfinite()
    assert (f"cut to the model's {POSITIONS} tokens: " in said.text) == (length == POSITIONS)


def test_long_rows_of_other_origin_are_refused_and_generation_stops_in_time(tmp_path, said):
    save(tmp_path, "gpt2", "causal_lm")
    special = {"suppress_tokens": list(range(VOCABULARY.index(WORDS[0])))}
    task = HuggingFace(str(tmp_path), generation=special).eval()
    ids = torch.full((1, POSITIONS + 1), EOS)
    with pytest.raises(UsageError, match=f"set data.train.max_length={POSITIONS}"):
        task.loss({"input_ids": ids, "labels": ids})
    with pytest.raises(
        UsageError, match=f"a.txt:1: the prompt is over the model's {POSITIONS} tokens"
    ):
        task.inputs([write(tmp_path / "a.txt", " ".join(WORDS * 2))])
    answers = task.predict(whole(task.inputs([write(tmp_path / "a.txt", "sun\nsun fog day")])))
    assert [len(text.split()) for text in answers] == [POSITIONS + 1] * 2
    assert "Generation is cut" in said.text


def test_prediction_and_the_export_use_the_tokenizer_that_training_used(tmp_path):
    save(tmp_path / "model", "gpt2", "causal_lm")
    words = [*VOCABULARY[: -len(WORDS)], *reversed(WORDS)]
    save_tokenizer(tmp_path / "other", words=words)
    file = write(tmp_path / "a.txt", "sun fog")
    data = Text(file, str(tmp_path / "other"))
    task = task_for(data, str(tmp_path / "model"), "causal_lm")
    task.export(tmp_path / "export")
    assert task.inputs([file])[0]["input_ids"] == [words.index("sun"), words.index("fog")]
    (tmp_path / "other").rename(tmp_path / "gone")
    exported = task_for(data, str(tmp_path / "export"), "causal_lm")
    assert exported.inputs([file])[0] == task.inputs([file])[0]


def test_a_missing_or_unsuitable_tokenizer_is_reported(tmp_path, tokenizer, said):
    save_model(tmp_path, "bert", "masked_lm")
    file = write(tmp_path / "a.txt", "Sonne und Nebel")
    with pytest.raises(UsageError, match=r"has no tokenizer|cannot load"):
        Text(file, str(tmp_path), "masked_lm")
    Text(file, tokenizer, "masked_lm")
    assert "100% of the tokens are <unk>" in said.text
