import gzip
import itertools
import json
import pickle
import random
import shutil

import pytest
import torch
from harness import execute, hvdtrain, train

from hvdtrain import UsageError
from hvdtrain.recipes.search import Search
from hvdtrain.recipes.translation import GNMT, ParallelText
from hvdtrain.recipes.translation.pairs import Pairs
from hvdtrain.recipes.translation.tokenizer import BOS, EOS, PAD, UNK

pytestmark = pytest.mark.usefixtures("cache")

PAIRS = [("Go, now.", "Geh jetzt!"), ('Say "hi"', "Grüß\u00a0ihn\u2028mal"), ('"Stop"', '"Halt"')]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
NUMBERS = (
    ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"],
    ["null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"],
)


def vocabulary(size):
    return {"vocabulary": "\n".join(f"w{n}" for n in range(size - 4)).encode(), "language": "en"}


def pairs_of(*files, **options):
    return [pair[1:] for pair in Pairs(tuple(map(str, files)), **options)]


@pytest.mark.parametrize(
    "content",
    [
        TSV.rstrip().encode(),
        TSV.replace("\n", "\r\n").encode("utf-8-sig"),
        TSV.encode("utf-16"),
        gzip.compress(TSV.encode()),
        f"English\tGerman\n{TSV}\n\t\n".encode(),
        f"My corpus\t\n\nsource\ttarget\n{TSV}".encode(),
        TSV.replace("\n", "\tCC-BY 2.0\n").encode(),
        ("id\ten\tde\n" + "".join(f"7\t{line}\n" for line in TSV.split("\n")[:-1])).encode(),
        ("target\tsource\n" + "".join(f"{b}\t{a}\n" for a, b in PAIRS)).encode(),
        TSV.replace('Say "hi"', '"Say ""hi"""').encode(),
    ],
    ids=range(10),
)
def test_tsv_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "a.TSV").write_bytes(content)
    assert pairs_of(tmp_path / "a.TSV") == PAIRS


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (["a\nb\nc\n", "x\ny"], "has 3 lines and .* has 2"),
        (["a\n", "x\n\nz\n"], "has 1 lines and .* has 3"),
        (["a\tx\nb,y\n"], "line 2, has 1 of 2 columns"),
        (["1\ta\tx\n2\tb\ty\n"], r"Column 1 .* data.columns=\[2,3\]"),
        (["en\tde\tfr\na\tb\tc\n"], "Choose two"),
        (["a\tgrüß\n"], "line 1, is not utf-8"),
    ],
)
def test_doubtful_files_get_the_cause(tmp_path, contents, message):
    for number, text in enumerate(contents):
        (tmp_path / str(number)).write_bytes(text.encode("cp1252"))
    with pytest.raises(UsageError, match=message):
        pairs_of(*sorted(tmp_path.glob("?")))


def test_prepared_bpe_files_are_read_as_they_are_and_mapped(tmp_path):
    texts = {
        "vocab": "Hal@@\nlo\n,\nhello\n",
        "en": "hello ,\nhello what\n",
        "de": "Hal@@ lo ,\nlo\n\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    files = [tmp_path / "en", tmp_path / "de"]
    data = ParallelText(files, training=True, vocabulary=tmp_path / "vocab", language="de")
    assert data[0]["target"].tolist() == [BOS, 4, 5, 6, EOS]
    assert data[1]["source"].tolist() == [BOS, 7, UNK, EOS]
    assert data.tokenizer.decode(data[0]["target"].tolist()) == "Hallo,"
    copy = pickle.loads(pickle.dumps(data))
    assert "_ids" not in vars(copy) and copy[0]["target"].equal(data[0]["target"])
    assert not data._ids.flags.owndata and not data._ids.flags.writeable
    assert ParallelText(files, **data.metadata())[0]["reference"] == "Hallo,"


def test_full_model_has_the_published_size():
    with torch.device("meta"):
        model = GNMT(vocabulary(32_317))
    assert sum(parameter.numel() for parameter in model.parameters()) == 160_665_150


def toy_model(size, seed):
    torch.manual_seed(seed)
    model = GNMT(vocabulary(size), width=8, layers=4, init="small").eval().requires_grad_(False)
    model.classifier.weight.mul_(20)
    model.classifier.bias[EOS] -= 1
    return model


def test_loss_is_label_smoothed_and_blind_to_padding():
    model, rows = toy_model(9, 0), [([2, 4, 5, 6, 3], [2, 7, 3]), ([2, 8, 3], [2, 4, 5, 5, 3])]
    expected = 0
    for source, target in rows:
        memory = model.encode(torch.tensor([source]))
        outputs = model.decoder(model.embedding(torch.tensor([target[:-1]])), memory)[0][0]
        costs = -model.classifier(outputs).log_softmax(1)
        expected += 0.9 * costs[range(len(costs)), target[1:]].sum() + 0.1 * costs.mean(1).sum()
    sides = ([torch.tensor(row[side]) for row in rows] for side in (0, 1))
    source, target = (torch.nn.utils.rnn.pad_sequence(side, True, PAD) for side in sides)
    loss, count = model.loss({"source": source, "target": target})
    assert count == 2 and loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_wide_beam_equals_exhaustive_search():
    words, limit, winners = (UNK, 4, 5), 3, set()
    candidates = [c for n in range(limit + 1) for c in itertools.product(words, repeat=n)]
    for seed in range(12):
        model = toy_model(6, seed)
        model.search = Search(
            BOS, EOS, beam=len(candidates), length_penalty=2.0, coverage_penalty=0.5
        )
        memory = model.encode(torch.tensor([[BOS, 4, 5, 4, EOS]]))

        def score(tokens, model=model, memory=memory):
            outputs, weights, _ = model.decoder(
                model.embedding(torch.tensor([[BOS, *tokens]])), memory
            )
            chosen = model.classifier(outputs[0]).log_softmax(1)[
                range(len(tokens) + 1), [*tokens, EOS]
            ]
            coverage = weights[0].sum(0).clamp(max=1).log().sum()
            return chosen.sum() / ((5 + len(tokens) + 2) / 6) ** 2 + 0.5 * coverage

        best = max(candidates, key=score)
        assert model.best_tokens(memory, torch.tensor([limit])) == [list(best)]
        winners.add(best)
    assert len(winners) > 3


def test_translation_does_not_depend_on_its_batch():
    model = toy_model(12, 1)
    rows = [torch.tensor([BOS, *torch.randint(4, 12, (n,)), EOS]) for n in (7, 1, 0, 3, 12, 3)]
    together = model.predict({"source": torch.nn.utils.rnn.pad_sequence(rows, True, PAD)})
    assert together == [model.predict({"source": row[None]})[0] for row in rows]
    assert together[2] == "" and len(set(together)) > 3


def test_small_recipe_learns_and_scores_as_the_sacrebleu_command_does(tmp_path, cache):
    chance = random.Random(0)
    # Rising numbers, so that a few hundred steps are enough.
    rows = [sorted(chance.sample(range(10), chance.randint(4, 6))) for _ in range(1040)]
    english, german = ([" ".join(side[n] for n in row) for row in rows] for side in NUMBERS)
    lines = [f"{a}\t{b}" for a, b in zip(english[40:], german[40:], strict=True)]
    (tmp_path / "train.tsv").write_text("\n".join([*lines, "alone\t", "one " * 200 + "\teins"]))
    (tmp_path / "val.en").write_text("\n".join(english[:40]))
    (tmp_path / "val.de").write_text("\n".join(german[:40]))
    settings = ["experiment=gnmt_small", "model.width=32", "model.dropout=0", "optim.lr=0.02"]
    settings += [f"data.train.path={tmp_path}/train.tsv", "batch.size=16", "train.epochs=20"]
    settings += [f"data.val.path=[{tmp_path}/val.en,{tmp_path}/val.de]", "eval.target=60"]
    run = train(tmp_path / "run", *settings, "schedule.warmup_steps=5", ranks=2)
    assert (
        run.summary["reason"] == "eval.target=60" and "case:lc" in run.summary["val"]["signature"]
    )
    assert "1 pair of" in run.result.stderr and run.result.stderr.count("Left out") == 2

    shutil.rmtree(cache)
    (tmp_path / "train.tsv").unlink()
    source = (tmp_path / "val.en").read_bytes()
    result = hvdtrain(
        "predict", run.path, "-o", tmp_path / "out", "batch.size=7", stdin=source, ranks=3
    )
    assert result.status == 0, result.output
    scored = execute(
        ["sacrebleu", tmp_path / "val.de", "-i", tmp_path / "out", "-lc", "-b", "-w", "6"]
    )
    assert float(scored.stdout) == pytest.approx(run.summary["val"]["bleu"], abs=1e-5)
    assert json.loads(hvdtrain("eval", run.path).stdout) == run.summary["val"]


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ('"en"\t"de"\n"A ""b"""\t"C"\n"D"\t"E"\n', [('A "b"', "C"), ("D", "E")]),
        ('A\tB\n"C\tD"\tE\n"F"\t"G"\n', [("A", "B"), ("C\tD", "E"), ('"F"', '"G"')]),
    ],
)
def test_a_spreadsheets_quotes_go_and_a_sentences_own_stay(tmp_path, text, pairs):
    (tmp_path / "a.tsv").write_text(text)
    assert [row[1:] for row in Pairs((str(tmp_path / "a.tsv"),))] == pairs
