"""The speech models, their scores, and jobs that train them."""

import json
import shutil

import pytest
import torch
from harness import hvdtrain, train
from speech_writers import FEATURES, TONES, kaldi_folder
from torch import nn

from hvdtrain.recipes.speech import ListenAttendSpell, TdnnLstm
from hvdtrain.recipes.speech.batches import padded
from hvdtrain.recipes.speech.recognizer import alignment
from hvdtrain.recipes.speech.speller import attend
from hvdtrain.recipes.speech.vocabulary import Units
from hvdtrain.training.precision import guard_recurrent_layers

pytestmark = pytest.mark.usefixtures("cache")
TEXTS = ["LOW HIGH", "MID", "HIGH MID LOW"]


def model(kind):
    torch.manual_seed(0)
    if kind == "mmi":
        return TdnnLstm(FEATURES, Units("lexicon").vocabulary(TEXTS).saved, None, 16, 2, dropout=0)
    saved = Units().vocabulary(TEXTS).saved
    return ListenAttendSpell(FEATURES, saved, None, 12, 2, 4, 6, 5, init="small", beam=3)


def batch(task, utterances, texts):
    targets = task.vocabulary.targets([text.lower().split() for text in texts])
    return {**padded(utterances), "targets": targets}


def test_full_size_parameter_counts():
    def count(task):
        return sum(parameter.numel() for parameter in task.parameters())

    graphemes = Units().vocabulary(TEXTS).saved
    pieces = {**graphemes, "kind": "pieces", "entries": b"\n" * 16_327}
    phones = {
        **graphemes,
        "kind": "lexicon",
        "entries": f"w {' '.join(map(str, range(84)))}".encode(),
    }
    with torch.device("meta"):
        assert count(ListenAttendSpell({}, graphemes)) == 132_078_844 + 40_960
        assert count(ListenAttendSpell({}, pieces, embedding=96)) == 183_664_872 + 40_960
        assert count(TdnnLstm({}, phones)) == 11_641_500 + 501 * 87 + 86**2 + 2 * 86


def test_the_spellers_own_backward_pass_equals_autograd_over_a_plain_loop():
    task = model("las").double()
    given = batch(task, [torch.randn(n, 20).double() for n in (30, 17, 22)], TEXTS)
    memory, tokens = task.encode(given), given["targets"].clamp(min=0)
    context, state, states = attend(0 * memory.keys[:, :1], memory, task.vector)[0][:, 0], None, []
    for column in tokens.T:
        state = task.first(torch.cat([task.embedding(column), context], 1), state)
        context = attend(task.query(state[0])[:, None], memory, task.vector)[0][:, 0]
        states.append(torch.cat([context, state[0]], 1))
    states = torch.stack(states, 1)
    plain = task.output(torch.cat([task.second(states)[0], states[..., :24]], 2))
    ours, outer = task.logits(memory, tokens), torch.randn_like(plain)
    torch.testing.assert_close(ours, plain)
    slopes = [
        torch.autograd.grad(side, list(task.parameters()), outer, retain_graph=True)
        for side in (ours, plain)
    ]
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_neither_the_spellers_states_nor_its_gradients(dtype):
    task, results = model("las"), []
    given = batch(task, [torch.randn(n, 20) for n in (30, 17, 22)], TEXTS)
    memory, tokens = task.encode(given), given["targets"].clamp(min=0)
    task._read_out = lambda states, carried: (states, carried)
    leaves = [memory.values, task.vector, task.query.weight, *task.first.parameters()]
    for enabled in (False, True):
        with torch.autocast("cpu", dtype, enabled):
            states = task.logits(memory, tokens)
        results.append([states, *torch.autograd.grad(states.sum(), leaves, retain_graph=True)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["las", "mmi"])
def test_an_utterance_does_not_depend_on_its_batch(kind):
    task, utterances = model(kind), [torch.randn(n, 20) * 3 for n in (61, 19, 50)]
    together = batch(task, utterances, TEXTS)
    wider = {**together, "features": nn.functional.pad(together["features"], (0, 0, 0, 9))}
    torch.testing.assert_close(task.loss(together), task.loss(wider))
    with torch.no_grad():
        task.eval().output.weight *= 30
        alone = [batch(task, [u], [text]) for u, text in zip(utterances, TEXTS, strict=True)]
        heard = task.predict(together)
        assert heard == [task.predict(each)[0] for each in alone] and any(heard)
        losses = sum(task.loss(each)[0] for each in alone)
        torch.testing.assert_close(task.loss(together)[0], losses, rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["las", "mmi"])
def test_mixed_precision_gives_about_the_same_loss(kind):
    task = model(kind)
    given = batch(task, [torch.randn(n, 20) for n in (61, 19, 50)], TEXTS)
    guard_recurrent_layers(task)
    with torch.autocast("cpu"):
        loss = task.loss(given)[0]
    loss.backward()
    assert loss.item() == pytest.approx(task.loss(given)[0].item(), rel=0.02)
    assert all(parameter.grad.isfinite().all() for parameter in task.parameters())


def test_error_rates_are_sums_over_the_set_and_not_means_of_rates():
    results = [("b", "A B C D", "A X D E F"), ("a", "A", "A"), ("c", "", "Z")]
    scores = model("las").scores({"results": results, "loss": 1, "count": 1})
    assert (scores["wer"], scores["words"], scores["cer"]) == (5 / 5, 5, 6 / 8)
    assert alignment("u", "THE CAT SAT DOWN", "CAT SET DOWN NOW").splitlines() == [
        "u  errors 3  words 4",
        "REF THE CAT SAT DOWN ***",
        "HYP *** CAT SET DOWN NOW",
        "    D       S        I",
        "",
    ]


def test_word_pieces_merge_the_lowest_id_first(tmp_path):
    (tmp_path / "pieces").write_text("<unk>\n<s>\n</s>\nbc\t-1\nab\n▁a\n▁\na\nb\nc\n")
    pieces = Units("pieces", str(tmp_path / "pieces")).vocabulary(TEXTS)
    assert pieces.encode(["abc", "abz"]) == [5, 3, 6, 4, 0]
    learnt = Units("pieces", size=30).vocabulary(TEXTS * 9)
    assert learnt.decode(ids := learnt.encode(["mid", "low"])) == ["mid", "low"] and len(ids) < 6
    assert Units().vocabulary(TEXTS).encode(["a'", "z"]) == [5, 32, 3, 30]


@pytest.fixture
def tones(tmp_path):
    kaldi_folder(tmp_path / "train", 60)
    paths = [f"data.{name}.path={tmp_path / name}" for name in ("train", "val")]
    return kaldi_folder(tmp_path / "val", 9, seed=1), [
        "model.width=32",
        "batch.max_seconds=3",
        *paths,
    ]


def test_mmi_learns_and_its_export_transcribes_files(tones, tmp_path):
    texts, settings = tones
    grams = "".join(f"-0.6 {word}\n" for word in ("<s>", "</s>", *TONES))
    (tmp_path / "lm").write_text(f"\\data\\\nngram 1=5\n\\1-grams:\n{grams}\\end\\\n")
    settings += ["experiment=mmi_small", f"model.lm={tmp_path / 'lm'}", "optim.lr=0.02"]
    run = train(tmp_path / "run", *settings, "train.epochs=16", "eval.every_steps=999", ranks=2)
    assert run.summary["val"]["wer"] == 0
    assert (
        f"REF {texts['u000']}\nHYP {texts['u000']}\n"
        in (run.path / "eval/alignments.txt").read_text()
    )
    assert hvdtrain("export", run.path, tmp_path / "export").status == 0
    for name in ("run", "train", "cache"):
        shutil.rmtree(tmp_path / name)
    (tmp_path / "lm").unlink()
    files = [tmp_path / "val" / f"{name}.wav" for name in reversed(texts)]
    lines = hvdtrain("predict", tmp_path / "export", *files).stdout.splitlines()
    assert lines == [f"{file}\t{texts[file.stem]}" for file in files]
    scored = hvdtrain("eval", tmp_path / "export", "--output", tmp_path / "reports")
    assert json.loads(scored.stdout)["words"] == len(" ".join(texts.values()).split())
    assert (tmp_path / "reports/alignments.txt").read_text().count("errors 0") == len(texts)


@pytest.mark.parametrize("experiment", ["las_small", "mmi_small"])
def test_one_and_three_ranks_give_one_result_with_all_augmentation(tones, tmp_path, experiment):
    settings = [f"experiment={experiment}", *tones[1], "train.exact=true", "batch.per_step=3"]
    settings += ["train.max_steps=8", "data.train.speeds=[0.9,1,1.1]", "eval.every_steps=8"]
    settings += [f"data.train.noise.path={tmp_path / 'val'}", "log.every_steps=1"]
    settings += ["train.weight_noise=0.05", "train.weight_noise_from=2", "log.weight_norm=true"]
    one = train(tmp_path / "one", *settings)
    three = train(tmp_path / "three", *settings, "data.train.cache_features=false", ranks=3)
    assert one.sha == three.sha and one.summary["val"] == three.summary["val"]
    logged = {"log_perplexity", "tokens_right"} if experiment == "las_small" else {"frame_loss"}
    assert logged | {"grad_norm", "weight_norm"} < set(one.steps[-1])
