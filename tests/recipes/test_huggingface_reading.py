"""Validation and `predict` read text as training did."""

import json

import pytest
import tokenizers
from tiny_transformers import BOS, EOS, POSITIONS, VOCABULARY, WORDS, named, save, whole

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import HuggingFace, Text, tokens

SUN, FOG = VOCABULARY.index("sun"), VOCABULARY.index("fog")


def write(path, text, encoding="utf-8"):
    path.write_text(text, encoding=encoding)
    return str(path)


def ids_of(data):
    return [data[index]["input_ids"] for index in range(len(data))]


@pytest.fixture
def bert(tmp_path):
    save(tmp_path / "bert", "bert", "masked_lm")
    return str(tmp_path / "bert")


def classifier(bert, file, **keys):
    data = Text(file, bert, "classification", **keys)
    return data, HuggingFace(bert, "classification", **data.metadata())


@pytest.mark.parametrize(("max_length", "most"), [(3, 3), (512, POSITIONS)])
def test_predict_cuts_a_classifiers_text_as_training_did(tmp_path, bert, said, max_length, most):
    file = write(tmp_path / "a.csv", f"text,label\n{' '.join(WORDS * 2)},a\nsun,b\n")
    data, task = classifier(bert, file, max_length=max_length)
    assert ids_of(task.inputs([file])) == ids_of(data) and len(data[0]["input_ids"]) == most
    assert f"1 example cut to {most} tokens" in said.text


@pytest.mark.parametrize(
    ("name", "text", "remark"),
    [
        ("b.csv", 'text\nsun\n""\nfog\n', ""),
        ("b.csv", "id,text\n1,sun\n,\n3,fog\n", ""),
        ("b.tsv", "text\nsun\n\nfog\n", ""),
        ("b.csv", "sun\n\nfog\n", "no column 'text', so each whole line is an example"),
    ],
)
def test_predict_answers_every_row_of_a_table_or_of_plain_lines(
    tmp_path, bert, said, name, text, remark
):
    _, task = classifier(bert, write(tmp_path / "a.csv", "text,label\nsun,a\nfog,b"))
    assert ids_of(task.inputs([write(tmp_path / name, text)])) == [[SUN], [BOS], [FOG]]
    assert remark in said.text


def test_predict_advises_no_encoding_key_since_it_has_none(tmp_path, bert):
    _, task = classifier(bert, write(tmp_path / "a.csv", "text,label\nsun,a\nfog,b"))
    with pytest.raises(UsageError, match=r"Save it as UTF-8.$"):
        task.inputs([write(tmp_path / "b.csv", "text\ncafé", "cp1252")])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "  sun"),
        ("a.jsonl", json.dumps({"text": "  sun"})),
        ("a.csv", 'text\n"  sun"'),
        ("a.tsv", "text\n  sun"),
    ],
)
@pytest.mark.parametrize("strip", [None, True, False])
def test_indentation_is_kept_or_reported_and_alike_in_every_set(
    tmp_path, bert, said, name, text, strip
):
    tokenizer = tokens.load_tokenizer(bert)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "isolated")
    tokenizer.save_pretrained(bert)
    data = Text(file := write(tmp_path / name, text), bert, "masked_lm", strip=strip)
    val = Text(file, bert, "masked_lm", **data.metadata())
    prompts = HuggingFace(bert, "masked_lm", **data.metadata()).inputs([file])
    assert data.sizes[0, 0] == val.sizes[0, 0] == prompts.sizes[0] == (3 if strip is False else 1)
    assert said.text.count("Indentation is removed") == (strip is None)


@pytest.mark.parametrize("text", ["sun fog", "<s> sun fog", "<s> sun fog </s>"])
def test_a_start_or_end_token_in_the_text_is_not_doubled(tmp_path, text):
    save(tmp_path, "gpt2", "causal_lm")
    tokenizer = tokens.load_tokenizer(str(tmp_path))
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer.save_pretrained(tmp_path)
    data = Text(file := write(tmp_path / "a.txt", text), str(tmp_path))
    prompts = HuggingFace(str(tmp_path), **data.metadata()).inputs([file])
    assert ids_of(data) == ids_of(prompts) == [[BOS, SUN, FOG, EOS]]


def test_validation_classes_in_another_order_are_refused(tmp_path, bert):
    file = write(tmp_path / "a.csv", "text,label\nsun,a\nfog,b")
    training = Text(file, bert, "classification").metadata()["text_data"]
    for classes in (["b", "a"], ["B", "A"], ["a", "c", "b"]):
        with pytest.raises(UsageError, match="trained on a, b, in that order"):
            Text(file, bert, "classification", classes=classes, text_data=training)
    assert Text(file, bert, "classification", classes=["A", "B"], text_data=training)[1]["labels"]


@pytest.mark.parametrize(
    ("last", "warned"), [("Total,9", True), ("Summe,10.5", True), ("fog,9", False)]
)
def test_a_row_of_totals_among_scores_gets_a_warning(tmp_path, bert, said, last, warned):
    file = write(tmp_path / "a.csv", f"text,label\nsun,1\nice,2\nday,3\nwet,4.5\n{last}")
    Text(file, bert, "regression")
    assert ("a.csv:6 seems to be a row of totals" in said.text) == warned


def test_a_model_named_by_its_class_learns_scores_or_is_refused(tmp_path, bert):
    data = Text(write(tmp_path / "a.csv", "text,label\nsun,1.5\nfog,2"), bert, "regression")
    task = HuggingFace(bert, "BertForSequenceClassification", **data.metadata()).eval()
    errors = task(**whole(data)).logits[:, 0] - whole(data)["labels"]
    assert task.loss(whole(data))[0].item() == pytest.approx(errors.square().sum().item())
    with pytest.raises(UsageError, match="would learn from the wrong labels"):
        HuggingFace(bert, "BertForMaskedLM", **data.metadata())


def test_only_training_reports_a_new_head(tmp_path, said):
    save(tmp_path, "bert", "classification", **named("a", "b", "c"))
    task = HuggingFace(str(tmp_path), "classification", classes=["x", "y"])
    assert not said.text
    for _ in range(2):
        task.parameter_groups()
    assert said.text.count("training gives it new outputs for 2 classes") == 1
