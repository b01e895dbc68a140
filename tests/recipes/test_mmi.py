"""LF-MMI's sums, against their definition, and the search for words."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain import UsageError
from hvdtrain.recipes.speech import graphs, lexicon, lexicon_file
from hvdtrain.recipes.speech.decoder import Decoder
from hvdtrain.recipes.speech.forward_backward import denominator, numerator
from hvdtrain.recipes.speech.tdnn_lstm import Bigram
from hvdtrain.recipes.speech.vocabulary import Units

PHONES, FRAMES = 3, 5
pronunciation = st.lists(st.integers(1, PHONES), min_size=1, max_size=2).map(tuple)
transcript = st.lists(st.lists(pronunciation, min_size=1, max_size=2), max_size=2)
utterances = st.lists(st.tuples(transcript, st.integers(1, FRAMES)), min_size=1, max_size=3)


def inputs(count, frames=FRAMES, seed=0):
    torch.manual_seed(seed)
    bigram = Bigram(PHONES).double()
    for parameter in bigram.parameters():
        parameter.data.normal_()
    return torch.randn(count, frames, PHONES + 1).double().log_softmax(2), bigram().detach()


def by_phones(scores, bigram):
    """Return each phone sequence's probability, summed over every labelling of the frames."""
    totals, scores, bigram = {}, scores.tolist(), bigram.tolist()
    for labels in itertools.product(range(PHONES + 1), repeat=len(scores)):
        phones = tuple(label for label, _ in itertools.groupby(labels) if label)
        heard = sum(row[label] for row, label in zip(scores, labels, strict=True))
        likely = sum(bigram[a][b] for a, b in itertools.pairwise((0, *phones, 0)))
        totals[phones] = totals.get(phones, 0) + math.exp(heard + likely)
    return totals


def ways_to_say(words):
    pause = [(), (lexicon.SILENCE,)]
    choices = [pause, *(part for word in words for part in (word, pause))]
    return [sum(parts, ()) for parts in itertools.product(*choices)]


@given(utterances, st.integers(0, 99))
@settings(max_examples=40)
def test_both_sums_match_exhaustive_enumeration(batch, seed):
    scores, bigram = inputs(len(batch), seed=seed)
    lengths = torch.tensor([length for _, length in batch])
    targets = graphs.batched([graphs.numerator(words, lexicon.SILENCE) for words, _ in batch])
    above, below = numerator(scores, lengths, targets, bigram), denominator(scores, lengths, bigram)
    for row, (words, length) in enumerate(batch):
        totals = by_phones(scores[row, :length], bigram)
        expected = sum(totals.get(way, 0) for way in ways_to_say(words)) / 2 ** (len(words) + 1)
        assert above[row].exp().item() == pytest.approx(expected, rel=1e-9, abs=1e-200)
        assert below[row].exp().item() == pytest.approx(sum(totals.values()), rel=1e-9)


def test_gradients_pass_a_check():
    scores, bigram = inputs(3, frames=7)
    said = [[[(2, 2), (3,)], [(3, 1)]], [[(1,)]], [[(2,), (2, 3)]]]
    targets = graphs.batched([graphs.numerator(words, lexicon.SILENCE) for words in said])
    lengths, scores = torch.tensor([7, 1, 4]), scores.requires_grad_()
    assert torch.autograd.gradcheck(lambda y: denominator(y, lengths, bigram), scores)
    assert torch.autograd.gradcheck(
        lambda y, p: numerator(y, lengths, targets, p), (scores, bigram.clone().requires_grad_())
    )


@pytest.mark.parametrize("sharpness", [1, 40])
def test_one_pronunciation_and_no_silence_is_torchs_ctc(sharpness):
    logits, bigram = inputs(2, frames=300)
    logits = (logits * sharpness).requires_grad_()
    phones, lengths = torch.randint(1, PHONES + 1, (2, 90)), torch.tensor([300, 211])
    targets = graphs.batched([graphs.numerator([[tuple(p)]], None) for p in phones.tolist()])
    scores = logits.log_softmax(2)
    ours = numerator(scores, lengths, targets, None)
    theirs = -torch.ctc_loss(scores.transpose(0, 1), phones, lengths, torch.tensor([90, 90]), 0, 0)
    torch.testing.assert_close(ours, theirs)
    slopes = [torch.autograd.grad(side.sum(), logits, retain_graph=True) for side in (ours, theirs)]
    torch.testing.assert_close(*slopes)
    closed = torch.nn.functional.pad(phones, (1, 1))
    with_bigram = numerator(scores, lengths, targets, bigram)
    torch.testing.assert_close(with_bigram, theirs + bigram[closed[:, :-1], closed[:, 1:]].sum(1))
    assert (denominator(scores, lengths, bigram) >= with_bigram).all()


def plain_numerator(scores, graph, bigram):
    """The forward recursion over a dense matrix, for autograd."""
    phones = torch.tensor(graph.phones)
    odd = torch.arange(len(phones)) % 2
    moves = torch.full((len(phones),) * 2, graphs.NEVER, dtype=torch.double)
    finals = moves[0].clone()
    for start, end, weight in graph.arcs:
        moves[start, end] = weight
    for state, weight in graph.finals:
        finals[state] = weight
    moves = moves + bigram[phones][:, phones] * odd * (1 - torch.eye(len(phones)))
    return plain_total(scores[:, phones * odd], moves, finals + bigram[phones, 0])


def plain_denominator(scores, bigram):
    states = [(phone, 0) for phone in range(PHONES + 1)] + [(p, p) for p in range(1, PHONES + 1)]

    def move(last, emitted, phone, emits):
        if phone == last and emits in (0, emitted):
            return 0
        return bigram[last, phone].item() if emits else graphs.NEVER

    moves = torch.tensor([[move(*a, *b) for b in states] for a in states], dtype=torch.double)
    phones, labels = map(list, zip(*states, strict=True))
    return plain_total(scores[:, labels], moves, bigram[phones, 0].detach())


def plain_total(emissions, moves, finals):
    sums = moves[0] + emissions[0]
    for frame in emissions[1:]:
        sums = (sums[:, None] + moves).logsumexp(0) + frame
    return (sums + finals).logsumexp(0)


@pytest.mark.parametrize(
    ("lengths", "sharpness", "bigram_sharpness"),
    [([97, 50, 49, 48], 1, 1), ([1500, 31], 40, 1), ([120, 75], 30, 10)],
    ids=["around a chunk", "long and badly matching", "unlikely bigrams"],
)
def test_sums_and_gradients_match_autograd_over_a_plain_loop(lengths, sharpness, bigram_sharpness):
    scores, bigram = inputs(len(lengths), frames=max(lengths))
    scores = (scores * sharpness).log_softmax(2).requires_grad_()
    bigram = (bigram * bigram_sharpness).requires_grad_()
    words = [[(2, 2), (3,), (1, 3)], [(3, 1)], [(2,), (2, 3)]]
    said = [graphs.numerator(words * (2 + n // 300), lexicon.SILENCE) for n in lengths]
    alone = [row[:length] for row, length in zip(scores, lengths, strict=True)]
    above = [plain_numerator(*each, bigram) for each in zip(alone, said, strict=True)]
    below = [plain_denominator(row, bigram) for row in alone]
    lengths, outer = torch.tensor(lengths), torch.randn(len(lengths)).double()
    for ours, plain, leaves in (
        (numerator(scores, lengths, graphs.batched(said), bigram), above, (scores, bigram)),
        (denominator(scores, lengths, bigram), below, scores),
    ):
        sides = ours, torch.stack(plain)
        torch.testing.assert_close(*sides, rtol=1e-10, atol=1e-9)
        slopes = [torch.autograd.grad(side, leaves, outer, retain_graph=True) for side in sides]
        torch.testing.assert_close(*slopes, rtol=1e-7, atol=1e-7)


def test_an_unfit_transcript_or_a_nan_stays_in_its_own_utterance():
    scores, bigram = inputs(4, frames=9)
    scores[1, 4, 2], scores[3, 4, 2] = math.nan, -math.inf
    said = [graphs.numerator([[(2, 3)]] * n, lexicon.SILENCE) for n in (5, 2, 2, 2)]
    totals = numerator(scores.requires_grad_(), torch.tensor([9] * 4), graphs.batched(said), bigram)
    slopes = torch.autograd.grad(totals.sum(), scores)[0]
    assert totals[0] < graphs.NEVER / 2 and not slopes[0].any() and totals[1].isnan()
    for row in (2, 3):
        own = scores[row].detach().clamp(min=graphs.NEVER).requires_grad_()
        plain = plain_numerator(own, said[row], bigram)
        torch.testing.assert_close(totals[row], plain)
        torch.testing.assert_close(slopes[row], torch.autograd.grad(plain, own)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_neither_sum_nor_its_gradient(dtype):
    scores, bigram = (each.float().requires_grad_() for each in inputs(2, frames=60))
    targets = graphs.batched([graphs.numerator([[(2, 3), (1,)]] * 4, lexicon.SILENCE)] * 2)
    lengths, results = torch.tensor([60, 33]), []
    for enabled in (False, True):
        with torch.autocast("cpu", dtype, enabled):
            loss = denominator(scores, lengths, bigram) - numerator(
                scores, lengths, targets, bigram
            )
        results.append([loss, *torch.autograd.grad(loss.sum(), (scores, bigram))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@given(st.lists(st.sampled_from(["a", "aa", "ab", "b"]), min_size=1, max_size=3), st.integers(1, 9))
def test_a_transcript_fits_exactly_when_its_graph_has_a_path(words, frames):
    book = lexicon.Lexicon(["a A", "aa A A", "ab A B", "ab B A A", "b B", "b A"])
    graph = graphs.numerator(list(map(book.pronunciations, words)), lexicon.SILENCE)
    scores, lengths = torch.zeros(1, frames, len(book.phones) + 1), torch.tensor([frames])
    total = numerator(scores, lengths, graphs.batched([graph]), None)
    assert book.fits(words, frames) == (total > graphs.NEVER / 2).item()


KALDI = "READ R IY D\nREAD R EH D\nRED R EH D\nA AH\nAD AH D\n"
ARPA = """\\data\\
ngram 1=6
ngram 2=2

\\1-grams:
-1 </s>
-99 <s> -0.3
-1 A -0.5
-3 AD
-0.5 READ -0.2
-1.5 RED -0.2

\\2-grams:
-0.1 A RED
-0.2 RED </s>

\\end\\
"""


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffAD\tAH  D \r\n\r\nred R EH D\r\nREAD R EH D\r\nA AH\r\nA AH\r\nREAD R IY D",
        ";;; CMUdict\nREAD  R IY D\nREAD(1)  R EH D # past\nRED  R EH D\nA  AH\nAD  AH D\n",
        "READ 1.0 R IY D\nREAD 0.4 R EH D\nRED 1 R EH D\nA 1.0 AH\nAD 1.0 AH D\n",
    ],
)
def test_lexicons_as_people_save_them_read_like_a_clean_one(tmp_path, text):
    (tmp_path / "clean").write_text(KALDI)
    (tmp_path / "saved").write_bytes(text.encode())
    assert lexicon_file.read(tmp_path / "saved", "utf-8") == lexicon_file.read(
        tmp_path / "clean", "utf-8"
    )


def decoder(folder, arpa):
    (folder / "lexicon").write_text(KALDI)
    (folder / "lm").write_text(arpa or "")
    vocabulary = Units("lexicon", str(folder / "lexicon")).vocabulary(["A"])
    search, classes = (
        Decoder(vocabulary, arpa and folder / "lm", 1, 20),
        ["-", *vocabulary.lexicon.phones],
    )

    def words(labels):
        heard = [classes.index(label) for label in labels.split()]
        return " ".join(search.words((np.eye(len(classes), dtype="f")[heard] - 1) * 15))

    return words


@pytest.mark.usefixtures("cache")
def test_the_search_follows_the_lexicon_and_the_language_model(tmp_path):
    plain = decoder(tmp_path, None)
    assert plain("SIL AH AH - AH D SIL R IY IY D -") == "a ad read" and plain("- SIL -") == ""
    with_model = decoder(tmp_path, ARPA)
    assert with_model("R EH D AH") == "read a" and with_model("AH - R EH D") == "a red"


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize(
    ("arpa", "message"),
    [(ARPA[:-8], "cut short"), (ARPA.replace("-0.1 A", "A"), "line 14"), ("hello", "not an ARPA")],
)
def test_a_bad_language_model_is_refused(tmp_path, arpa, message):
    with pytest.raises(UsageError, match=message):
        decoder(tmp_path, arpa)
