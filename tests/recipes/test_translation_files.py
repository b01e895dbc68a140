"""Parallel text as people save it: every pair is used, in the right direction, or is reported."""

import pickle

import pytest
import torch

from hvdtrain import UsageError
from hvdtrain.recipes.translation import GNMT, ParallelText, tokenizer
from hvdtrain.recipes.translation.pairs import Pairs

pytestmark = pytest.mark.usefixtures("cache")

PAIRS = [("We eat now.", "Mâncăm acum."), ("Yes, I know.", "Da, știu.")]
ROWS = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
BACKWARDS = "".join(f"{target}\t{source}\n" for source, target in PAIRS)
CHINESE = [("Tea, or coffee?", "喝茶，还是咖啡？"), ("Look: it snows!", "看：下雪了！")]  # noqa: RUF001


def read(folder, text, name="a.tsv", **options):
    """Return the pairs, and all that was said of them."""
    (folder / name).write_text(text, encoding="utf-8")
    pairs = Pairs((str(folder / name),), **options)
    return [pair[1:] for pair in pairs], " ".join(remark for _, remark in pairs.remarks)


def opened(file, text, **options):
    file.write_text(text, encoding="utf-8")
    (data := ParallelText(file, **options)).prepare()
    return data


@pytest.mark.parametrize("first", [("Hi", "Hi"), ("No", "Nu"), ("German", "Deutsch")])
def test_a_first_pair_that_spells_a_language_is_kept_and_so_is_its_repeat(tmp_path, first):
    line = "\t".join(first) + "\n"
    assert read(tmp_path, line + ROWS + line)[0] == [first, *PAIRS, first]
    files = [tmp_path / "a", tmp_path / "b"]
    for side, file in enumerate(files):
        file.write_text("\n".join(pair[side] for pair in [first, *PAIRS]), encoding="utf-8")
    assert [pair[1:] for pair in Pairs(tuple(files), columns=["en", "ro"])] == [first, *PAIRS]


@pytest.mark.parametrize(
    "names",
    [
        "English words/sentences\tFrench words/sentences",
        "Source (English)\tTarget (Romanian)",
        "en\tro",
        "EN\tRO",
        "English\tRomanian",
        "eng_Latn\tron_Latn",
        "text_en\ttext_ro",
        "et\tlv",
    ],
)
def test_a_header_of_any_language_is_not_trained_on_and_is_named(tmp_path, names):
    pairs, remarks = read(tmp_path, f"{names}\n{ROWS}{names}\n{ROWS}")
    assert pairs == PAIRS * 2
    assert "line 1, is left out as a header" in remarks and "its header, at line 4" in remarks


@pytest.mark.parametrize("names", ["Engleză\tRomână", "Said in English\tSaid in Romanian"])
def test_a_row_that_may_be_a_header_is_kept_with_a_warning_until_the_config_says(tmp_path, names):
    text = f"{names}\n{ROWS}"
    pairs, remarks = read(tmp_path, text)
    assert pairs[1:] == PAIRS and "line 1, is taken for a pair" in remarks
    assert read(tmp_path, text, header=False) == (pairs, "")
    assert read(tmp_path, text, header=True)[0] == PAIRS
    assert read(tmp_path, ROWS) == (PAIRS, "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'en,ro\nWe eat now.,Mâncăm acum.\n"Yes, I know.","Da, știu."\n'),
        ("a.csv", f"en\tro\n{ROWS}".replace("\t", ";")),
        ("a.csv", ROWS),
        ("a.txt", f"source\ttarget\n{ROWS}".replace("\t", "|")),
        ("a.tsv", f"Made by\tAna\n\nen\tro\n{ROWS}"),
        ("a.tsv", f"ro\tsource\n{BACKWARDS}"),
    ],
    ids=["commas", "semicolons", "tabs", "bars", "notes", "source last"],
)
def test_other_separators_quoting_and_notes_give_the_same_pairs(tmp_path, name, text):
    assert read(tmp_path, text, name)[0] == PAIRS


def test_a_sentence_over_two_lines_is_one_and_a_stray_tab_is_reported(tmp_path):
    pairs, remarks = read(tmp_path, f'{ROWS}"Go\non."\tHai.\nGo\ton.\tHai.\n')
    assert pairs[2] == ("Go\non.", "Hai.") and "over 2 columns (first at line 5)" in remarks


def test_one_side_alone_or_json_is_refused(tmp_path):
    with pytest.raises(UsageError, match="has 1 of 2 columns"):
        read(tmp_path, "Yes, I know.\nNo, I do not.\n", "train.en")
    with pytest.raises(UsageError, match="is JSON"):
        read(tmp_path, '{"en": "Yes", "ro": "Da"}\n', "train.jsonl")


@pytest.mark.parametrize("columns", [None, [1, 2]])
@pytest.mark.parametrize("names", ["ro\ten", "Romanian\tEnglish"])
def test_columns_mean_the_same_in_every_file_with_a_header(tmp_path, said, columns, names):
    joined = f"en\tro\n{ROWS}ro\ten\n{BACKWARDS}"
    train = opened(tmp_path / "train.tsv", joined, training=True, columns=columns)
    val = opened(tmp_path / "val.tsv", f"{names}\n{BACKWARDS}", columns=columns, **train.metadata())
    for data in (train, pickle.loads(pickle.dumps(val))):
        sides = [map(data[n].get, ("source", "target")) for n in range(len(data))]
        found = [tuple(train.tokenizer.decode(ids.tolist()) for ids in pair) for pair in sides]
        assert found == PAIRS * (len(data) // 2) and found
    assert [val[n]["reference"] for n in range(2)] == [target for _, target in PAIRS]
    said.clear()
    ParallelText(tmp_path / "train.tsv", training=True, columns=columns).prepare()
    assert "en is the source and ro the target" in said.text  # from the cache too


def test_aligned_files_in_the_other_order_than_trainings_get_a_warning(tmp_path, said):
    files = [tmp_path / "a.en", tmp_path / "a.ro"]
    for side, file in enumerate(files):
        file.write_text("\n".join(pair[side] for pair in PAIRS), encoding="utf-8")
    metadata = ParallelText(files, training=True).metadata()
    ParallelText(files, **metadata).prepare()
    assert not said.text
    ParallelText(files[::-1], **metadata).prepare()
    assert "is read from ro to en, but the model is trained from en to ro" in said.text


def test_a_table_without_a_header_gets_a_warning_if_training_read_other_columns(tmp_path, said):
    train = opened(tmp_path / "train.tsv", f"target\tsource\n{BACKWARDS}", training=True)
    opened(tmp_path / "val.tsv", BACKWARDS, **train.metadata())
    assert "val.tsv has no header" in said.text and "read the columns [2,1]" in said.text
    said.clear()
    val = opened(tmp_path / "val.tsv", BACKWARDS, columns=[2, 1], **train.metadata())
    assert val[0]["reference"] == PAIRS[0][1] and not said.text


def test_a_column_of_provenance_is_not_taken_for_the_source(tmp_path):
    text = "English\tYoruba\tsource\n" + ROWS.replace("\n", "\tnews\n")
    with pytest.raises(UsageError, match="'Yoruba' may be one of the two"):
        read(tmp_path, text)
    assert "may be one of the two" in read(tmp_path, text.replace("news", "The Times"))[1]
    assert read(tmp_path, text, columns=["English", "Yoruba"])[0] == PAIRS
    assert read(tmp_path, f"Romanian (target)\tEnglish (source)\n{BACKWARDS}")[0] == PAIRS


@pytest.mark.parametrize(
    ("text", "pairs", "remark"),
    [
        ('"en"\t"de"\t"score"\n"A"\t"B"\t-0.5\n', [("A", "B")], "are removed"),
        ('"en"\t"de"\n"A"\t"B"\n"C"\tNA\n', [("A", "B"), ("C", "NA")], "are removed"),
        ('"A"\t"B"\n"C"\tNA\n', [("A", "B"), ("C", "NA")], "are removed"),
        ('"en"\t"de"\n"A \\"b\\"."\t"C"\n', [('A "b".', "C")], "are removed"),
        ('en\tde\n"A, b."\tC\nD\tE\n', [('"A, b."', "C"), ("D", "E")], "line 2, keeps the"),
        ('en\tde\n"A"\t"B"\n"C"\t"D"\n', [('"A"', '"B"'), ('"C"', '"D"')], "line 2, keeps the"),
    ],
    ids=["number", "bare cell", "no header", "backslash", "one speech", "dialogue"],
)
def test_whether_a_tsv_keeps_its_quotes_is_reported(tmp_path, text, pairs, remark):
    found, remarks = read(tmp_path, text)
    assert found == pairs and remark in remarks


def scored(task, data):
    totals = task.statistics(data.collate([data[n] for n in range(len(data))]))
    return task.scores({**totals, "examples": len(data)})["bleu"]


def test_chinese_learnt_by_heart_comes_back_with_its_punctuation_and_bleu_100(tmp_path, said):
    text = "".join(f"{source}\t{target}\n" for source, target in CHINESE)
    train = opened(tmp_path / "train.tsv", text, training=True)
    val = opened(tmp_path / "val.tsv", text, **train.metadata())
    torch.manual_seed(0)
    settings = {**train.metadata(), "width": 16, "layers": 2, "dropout": 0, "init": "small"}
    task, batch = GNMT(**settings, bleu_tokenizer="zh"), train.collate([train[0], train[1]])
    optimizer = torch.optim.Adam(task.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        task.loss(batch)[0].backward()
        optimizer.step()
    assert task.predict(batch) == [target for _, target in CHINESE]
    assert scored(task, val) == pytest.approx(100) and not said.text
    (by_spaces := GNMT(**settings)).load_state_dict(task.state_dict())
    assert scored(by_spaces, val) == 0 and "model.bleu_tokenizer=zh" in said.text


def test_a_tokenizer_that_normalises_the_references_is_kept_and_named(tmp_path, said):
    # Such are the tokenizers of older runs.
    saved = {"sentencepiece": tokenizer.train_sentencepiece([(b, a) for a, b in CHINESE], 99)}
    val = opened(tmp_path / "a.tsv", "\t".join(CHINESE[0]), tokenizer=saved)
    assert val.tokenizer.decode(val[0]["target"].tolist()) == "喝茶,还是咖啡?"
    assert "tokenizer cannot write '\uff0c', '\uff1f'" in said.text


def test_references_too_short_for_bleu_get_a_warning(tmp_path, said):
    train = opened(tmp_path / "train.tsv", ROWS, training=True)
    val = opened(tmp_path / "val.tsv", ROWS.split("\n")[0], **train.metadata())
    scored(GNMT(**train.metadata(), width=4, layers=2), val)
    assert "No reference has four words" in said.text


def test_a_table_or_unknown_letters_given_to_predict_get_a_warning(tmp_path, said):
    train = opened(tmp_path / "train.tsv", ROWS, training=True)
    (tmp_path / "input").write_text(f"{ROWS}\u03a9\n", encoding="utf-8")
    assert len(GNMT(**train.metadata(), width=4, layers=2).inputs([tmp_path / "input"])) == 3
    assert "cut -f1" in said.text and f"text of 1 line: {tmp_path}/input:3" in said.text
