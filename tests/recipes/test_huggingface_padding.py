"""No example's loss or prediction depends on its neighbours, or on how a tokenizer pads."""

import itertools
import json
import random

import pytest
import torch
import transformers
from tiny_transformers import EOS, PAD, WORDS, named, save, save_model, save_tokenizer, whole

from hvdtrain.recipes.huggingface import HuggingFace, Text
from hvdtrain.recipes.huggingface.library import KINDS
from hvdtrain.recipes.huggingface.padding import Padding

CLASSES = ["low", "medium", "high"]
FAMILIES = {
    "causal_lm": ["gpt2", "llama", "bart"],
    "masked_lm": ["bert", "roberta", "convbert"],
    "seq2seq": ["t5", "bart"],
    "classification": ["gpt2", "llama", "bert", "xlnet", "bart"],
    "regression": ["gpt2", "convbert"],
}
PADS = {"missing": None, "shared": "</s>", "own": "<pad>"}
# A penalty on repetition would count an end token that is only padding.
GENERATION = {"max_new_tokens": 3, "repetition_penalty": 3.0}


def write_random_rows(path, kind, draw):
    """Texts differ in length, though two are alike."""
    labels = [-0.5, 1.0, 2.25] if kind == "regression" else CLASSES
    lengths = draw.sample(range(1, 9), 3)
    lines = [
        {
            "text": " ".join(draw.choices(WORDS, k=length)),
            "target": " ".join(draw.choices(WORDS, k=draw.randint(1, 6))),
            "label": draw.choice(labels),
        }
        for length in [*lengths, lengths[0]]
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return lines


def loss_alone(model, tokenizer, kind, line, example):
    """Return transformers' own summed loss, and its count."""
    ids = tokenizer(line["text"])["input_ids"]
    if kind == "causal_lm":
        ids = labels = ids if ids[-1] == EOS else [*ids, EOS]
        count = len(ids) - (model.config.model_type != "bart")  # BART's decoder does not shift
    elif kind == "masked_lm":  # the masks are random
        restored = [i if n == -100 else n for i, n in zip(example["input_ids"], example["labels"])]  # noqa: B905
        assert restored == ids
        ids, labels = example["input_ids"], example["labels"]
        count = sum(label != -100 for label in labels)
    elif kind == "seq2seq":
        labels = tokenizer(line["target"])["input_ids"]
        count = len(labels)
    else:
        labels = CLASSES.index(line["label"]) if kind == "classification" else line["label"]
        count = 1
    loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
    return loss.item() * count if count else 0, count


def prediction_alone(model, tokenizer, kind, text):
    inputs = tokenizer(text, return_tensors="pt")
    if model.can_generate():
        return tokenizer.decode(model.generate(**inputs, **GENERATION)[0], skip_special_tokens=True)
    logits = model(**inputs).logits[0]
    if kind == "classification":
        chance, number = logits.softmax(0).max(0)
        return {"label": CLASSES[number], "probability": pytest.approx(chance.item(), abs=1e-5)}
    return (
        pytest.approx(logits.item(), abs=1e-5)
        if kind == "regression"
        else logits.argmax(1).tolist()
    )


def plain(results):
    return [each.tolist() if torch.is_tensor(each) else each for each in results]


def test_the_property_covers_every_kind_of_text_model():
    assert set(KINDS) - set(FAMILIES) == {"image_classification"}  # which has no tokenizer


@pytest.mark.parametrize(
    ("kind", "family"), [(kind, family) for kind in FAMILIES for family in FAMILIES[kind]]
)
@torch.no_grad()
def test_each_loss_and_prediction_is_what_transformers_gives_for_the_example_alone(
    tmp_path, kind, family
):
    head = {"classification": named(*CLASSES), "regression": {"num_labels": 1}}.get(kind, {})
    folder, file = str(tmp_path), tmp_path / "rows.jsonl"
    # A decoder's config may name no pad token, or another than its tokenizer's.
    model_pads = [None, PAD, EOS] if family in ("gpt2", "llama") else [PAD]
    for number, (side, pad) in enumerate(itertools.product(["left", "right"], PADS)):
        pad_id = model_pads[(number + number // 3) % len(model_pads)]
        model = save_model(folder, family, kind, pad_token_id=pad_id, **head)
        save_tokenizer(folder, side, PADS[pad], ends=family == "bart" or number % 2 == 0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.padding_side, tokenizer.pad_token) == (side, PADS[pad])
        task = HuggingFace(folder, kind, generation=GENERATION if model.can_generate() else None)
        lines = write_random_rows(file, kind, random.Random(f"{kind} {family} {number}"))
        check_rows(task.eval(), model, tokenizer, kind, file, lines)


def check_rows(task, model, tokenizer, kind, file, lines):
    data = Text(str(file), str(file.parent), kind)
    examples = [data[index] for index in range(len(data))]
    batch = data.collate(examples)
    for index, (line, example) in enumerate(zip(lines, examples, strict=True)):
        expected = loss_alone(model, tokenizer, kind, line, example)
        if kind == "regression":  # a score cannot be left out, so take the others' away
            others = task.loss(data.collate(examples[:index] + examples[index + 1 :]))
            got = [a - b for a, b in zip(task.loss(batch), others, strict=True)]
        else:
            labels = torch.full_like(batch["labels"], -100)
            labels[index] = batch["labels"][index]
            got = task.loss({**batch, "labels": labels})
        assert list(map(float, got)) == pytest.approx(expected, rel=1e-4, abs=1e-4)
    expected = [prediction_alone(model, tokenizer, kind, line["text"]) for line in lines]
    assert plain(task.predict(whole(task.inputs([str(file)])))) == expected


def test_a_left_padding_tokenizer_gives_one_loss_at_batch_sizes_one_and_eight(tmp_path):
    save_model(tmp_path, "gpt2", "causal_lm", pad_token_id=None)
    save_tokenizer(tmp_path, "left", None)
    (tmp_path / "a.txt").write_text("\n".join(" ".join(WORDS[:n]) for n in range(1, 9)))
    data, task = Text(str(tmp_path / "a.txt"), str(tmp_path)), HuggingFace(str(tmp_path)).eval()
    losses, counts = zip(*(task.loss(data.collate([data[n]])) for n in range(8)), strict=True)
    torch.testing.assert_close(task.loss(whole(data)), (sum(losses), sum(counts)))


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("causal_lm", "gpt2"),
        ("seq2seq", "bart"),
        ("classification", "bert"),
        ("AutoModelForNextSentencePrediction", "bert"),
        ("AutoModelForTokenClassification", "bert"),
        ("AutoModelForQuestionAnswering", "bert"),
        ("AutoModelForMultipleChoice", "bert"),
    ],
)
@torch.no_grad()
def test_a_dataset_of_ones_own_may_pad_on_the_left(tmp_path, kind, family):
    model = save_model(tmp_path, family, kind)
    tokenizer, task = (
        save_tokenizer(tmp_path, "left", "</s>"),
        HuggingFace(str(tmp_path), kind).eval(),
    )

    def batch_of(texts):
        batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
        ids, mask = batch["input_ids"], batch["attention_mask"]
        if "Question" in kind:
            first = mask.argmax(1)
            return {**batch, "start_positions": first, "end_positions": first + 1}
        if "Choice" in kind:
            other = torch.where(mask == 1, ids - 1, ids)
            choices = {"input_ids": (ids, other), "attention_mask": (mask, mask)}
            return {k: torch.stack(v, 1) for k, v in choices.items()} | {"labels": ids[:, -1] % 2}
        if kind == "classification" or "Next" in kind:
            return {**batch, "labels": ids[:, -1] % 2}
        labels = ids.masked_fill(mask == 0, -100) if kind == "seq2seq" else ids
        return {**batch, "labels": labels % 2 if "Token" in kind else labels}

    texts = ["sun fog", "rain day ice wind snow", "dry wet storm"]
    alone = [batch_of([text]) for text in texts]
    counts = [task.loss(batch)[1] for batch in alone]
    total = sum(model(**batch).loss * count for batch, count in zip(alone, counts, strict=True))
    torch.testing.assert_close(task.eval().loss(batch_of(texts)), (total, sum(counts)))
    if model.can_generate():
        task = HuggingFace(str(tmp_path), kind, generation=GENERATION).eval()
    for together, batch in zip(plain(task.predict(batch_of(texts))), alone, strict=True):
        (expected,) = plain(task.predict(batch))
        assert together == (expected if model.can_generate() else pytest.approx(expected, abs=1e-5))


@pytest.mark.parametrize(
    ("family", "calls"), [("bert", 1), ("xlnet", 1), ("mixtral", 1), ("convbert", 3), ("funnel", 3)]
)
def test_only_a_model_that_sees_padding_runs_a_batch_in_parts(tmp_path, family, calls):
    save(tmp_path, family, "classification")
    (tmp_path / "a.csv").write_text(
        "text,label\n" + "".join(f"{'sun ' * n},{n % 2}\n" for n in (4, 5, 5, 8))
    )
    task, seen = HuggingFace(str(tmp_path), "classification").train(), []
    batch = whole(Text(str(tmp_path / "a.csv"), str(tmp_path), "classification"))
    task.loss(batch)
    task.model.register_forward_hook(lambda module, *_: seen.append(module.training))
    task.loss(batch)
    assert seen == [True] * calls


def test_an_examples_masks_follow_its_own_seed_and_not_its_neighbours(tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "a.txt").write_text(" ".join(WORDS) + "\n" + " ".join(WORDS * 3))
    data, labels = Text(str(tmp_path / "a.txt"), str(tmp_path), "masked_lm"), []
    for neighbours in ([], [1]):
        examples = [data[index] for index in neighbours]
        torch.manual_seed(1)
        labels.append(data.collate([*examples, data[0]])["labels"][-1, : len(WORDS)])
    assert torch.equal(*labels) and (labels[0] != -100).any()


@pytest.mark.parametrize(("ends", "pad", "exported"), [(False, "<pad>", PAD), (True, None, None)])
def test_an_exported_decoder_classifier_pools_the_token_that_it_trained_on(
    tmp_path, ends, pad, exported
):
    save_model(tmp_path, "gpt2", "classification", pad_token_id=None)
    save_tokenizer(tmp_path, "left", pad, ends)
    HuggingFace(str(tmp_path), "classification").export(tmp_path / "export")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "export").pad_token_id == exported
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert (tokenizer.padding_side, tokenizer.pad_token) == ("left", pad)


def test_a_loss_fills_no_cache():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
    model, ids = transformers.GPT2LMHeadModel(config), torch.tensor([[1, 2, 3]])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    assert model(**batch).past_key_values is not None
    assert Padding(model).forward(batch).past_key_values is None
