"""Lexicons, language models, tables and manifests as people save them, and their true faults."""

import json

import pytest
import soundfile
from speech_writers import FEATURES, RATE, cut, kaldi_folder, opened, spoken

from hvdtrain import UsageError
from hvdtrain.recipes.speech import KaldiFolder, LhotseCuts, LibriSpeech, arpa, lexicon_file
from hvdtrain.recipes.speech.batches import AudioFiles
from hvdtrain.recipes.speech.features import Features
from hvdtrain.recipes.speech.tables import read_table
from hvdtrain.recipes.speech.vocabulary import Units

pytestmark = pytest.mark.usefixtures("cache")

ENTRIES = ["cat k æ t", "go ɡ ow"]  # noqa: RUF001
CAT, GO = (entry.split(maxsplit=1)[1] for entry in ENTRIES)
ARPA = """\\data\\
ngram 1=3
ngram 2=1
\\1-grams:
-1 </s>
-99 <s> -0.5
-0.25 go -0.5
\\2-grams:
-0.1 go go
\\end\\
"""


def written(file, text):
    file.write_text(text, encoding="utf-8")
    return str(file)


def test_a_lexicon_of_the_montreal_forced_aligner_has_five_phones_and_no_numbers(tmp_path):
    text = f"cat\t0.99\t0.2\t1.1\t0.9\t{CAT}\ngo\t1\t0.04\t1\t1\t{GO}\ngo\t{GO}\n"
    lexicon = Units("lexicon", written(tmp_path / "a", text)).vocabulary(["go"]).lexicon
    assert sorted(set(lexicon.phones) - {"SIL", "SPN"}) == sorted(f"{CAT} {GO}".split())
    assert len(lexicon.words["go"]) == 1


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        (f"cat 1 {CAT}\ngo 1 {GO}", ""),
        (f"cat 1E-05 {CAT}\ngo {GO}", ""),
        (f"cat;0,5;{CAT}\n;;\ngo;1;{GO}", ""),
        (f'"cat","{CAT}"\n"go","{GO}"', ""),
        (f'"cat"\t"{CAT}"\t\n"go"\t"{GO}"\t', ""),
        (f"Short words\nWORD PHONES\ncat {CAT}\ngo {GO}", "as a title or header"),
        (f"Words\nIPA\tword\tkind\n{CAT}\tcat\tN\n{GO}\tgo\tV", "its header, in line 2"),
        (f"cat\t{CAT}\ngo\t{GO}\ngo cat\t{GO} {CAT}", "1 phrase (line 3)"),
        (f"cat\t1\t{CAT}\ngo\t0\t{GO}", ""),
        (f"cat 120 {CAT}\ngo 80 {GO}", "taken for a count"),
        (f"cat NaN {CAT}\ngo 0.5 {GO}\ngo n/a {GO}\ngo #DIV/0! {GO}\ngo {GO}", ""),
        (f"cat nan {CAT}\ngo \uff10\uff0e\uff15 {GO}\ngo \uff11 {GO}", ""),
        (f"cat {CAT} # old\ngo {GO} # place, danish", ""),
        (f"cat {CAT} # {GO}\ngo {GO}", "line 1, is cut at a #"),
    ],
    ids=[
        *("ones", "exponent", "semicolons", "commas", "quotes", "title", "header", "phrase"),
        *("integers", "counts", "no value", "full width", "comments", "compound"),
    ],
)
def test_other_spellings_of_a_lexicon_give_the_same_entries(tmp_path, said, text, remark):
    assert lexicon_file.read(written(tmp_path / "a", text), "utf-8") == ENTRIES
    assert remark in said.text and bool(remark) == bool(said.text)


@pytest.mark.parametrize(
    ("text", "entries"),
    [
        ("eux 2\nun 9 n\nty 1 t", ["eux 2", "ty 1 t", "un 9 n"]),
        ("eux 0.5 2\nun 1 9 n", ["eux 2", "un 9 n"]),
        ("no 7 3\nyes 12 4", ["no 7 3", "yes 12 4"]),
        ("five five\nsix six", ["five five", "six six"]),
        ("<noise> noise\na, a\nb b\nc c", ["<noise> noise", "a, a", "b b", "c c"]),
    ],
)
def test_phones_that_are_digits_or_words_stay(tmp_path, text, entries):
    assert lexicon_file.read(written(tmp_path / "a", text), "utf-8") == entries


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"cat {CAT} 0.5", "line 1, has a number among the phones of 'cat'"),
        (f"go {GO}\ncat 0.5", "line 2, has no phones"),
        (f"{CAT}\tcat\n{GO}\tgo", "line 1, has several words in its first column"),
        (f"cat\t{CAT}\tN\ngo\t{GO}\tV", "line 1, has a column after its phones"),
    ],
)
def test_a_doubtful_lexicon_is_refused_with_the_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        lexicon_file.read(written(tmp_path / "a", text), "utf-8")


def test_a_lexicon_without_spaces_between_phones_gets_a_warning(tmp_path, said):
    lexicon_file.read(
        written(tmp_path / "a", "".join(f"w{n}\t/w{n}/\n" for n in range(120))), "utf-8"
    )
    assert "120 phones for 120 entries" in said.text


def test_an_arpa_file_in_capitals_or_with_decimal_commas_keeps_its_bigram(tmp_path):
    def arcs(text):
        return list(arpa.arcs(written(tmp_path / "a", text), {"go": 1}))

    assert (2, 2, 1, pytest.approx(0.2302585)) in arcs(ARPA)
    assert arcs(ARPA.upper()) == arcs(ARPA.replace(".", ",")) == arcs(ARPA)
    faults = {
        "ngram 2=1": ("", "no 'ngram 2="),
        "\n-": ("\n", "above 0"),
        "-1 ": ("nan ", "line 5"),
    }
    for old, (new, message) in faults.items():
        with pytest.raises(UsageError, match=message):
            arcs(ARPA.replace(old, new))


def test_an_arpa_file_keeps_a_log_probability_above_0_with_a_warning(tmp_path, said):
    arcs = list(arpa.arcs(written(tmp_path / "a", ARPA.replace("-0.1", "0.02")), {"go": 1}))
    assert (2, 2, 1, pytest.approx(-0.0460517)) in arcs
    assert "line 9, has a log-probability above 0" in said.text


@pytest.mark.parametrize("words", ["good morning", "yes"])
def test_a_speaker_between_the_id_and_the_transcript_gets_a_warning(tmp_path, said, words):
    read_table(written(tmp_path / "segments", "u\tr\t0\t1"), "utf-8")
    assert not said.text
    read_table(written(tmp_path / "text", f"u\tspk1\t{words}"), "utf-8")
    assert "has a third column" in said.text and "a speaker" in said.text


def test_kaldi_tables_from_a_spreadsheet_lose_its_quotes_and_keep_their_times(tmp_path, said):
    soundfile.write(tmp_path / "a b.wav", spoken("LOW", 0.5), RATE)
    written(tmp_path / "wav.scp", 'r "a b.wav"')
    written(tmp_path / "text", '"u"\t"LOW, MID"')
    written(tmp_path / "segments", "u\tr\t0,1\t0,45")
    frames, *names = opened(KaldiFolder, tmp_path)[0]
    assert (len(frames), *names) == (35, "u", "low, mid")
    written(tmp_path / "text", "u\tLOW MID\tchecked")
    assert opened(KaldiFolder, tmp_path, training=False) and "has a third column" in said.text
    for file, text, message in (
        ("text", "LOW MID\tu", "the ids of text, such as 'LOW', are not those of segments"),
        ("segments", "u r 0 1,250", "line 1, .* as in 12.5"),
        ("segments", "u,r,0,1", "has ',' after each id"),
    ):
        written(tmp_path / file, text)
        with pytest.raises(UsageError, match=message):
            opened(KaldiFolder, tmp_path)


def test_an_archive_in_wav_scp_is_named_as_the_cause(tmp_path):
    written(tmp_path / "wav.scp", "u wav.ark:12"), written(tmp_path / "text", "u LOW")
    with pytest.raises(UsageError, match="archives are not read"):
        opened(KaldiFolder, tmp_path)


def test_two_transcripts_of_one_librispeech_utterance_are_refused(tmp_path):
    written(tmp_path / "a.trans.txt", "u LOW"), written(tmp_path / "b.trans.txt", "u MID")
    with pytest.raises(UsageError, match=r"b.trans.txt, line 1, gives u a different transcript"):
        opened(LibriSpeech, tmp_path)


def test_a_wav_header_with_length_0_is_named_as_the_cause_wherever_it_is_read(tmp_path, said):
    kaldi_folder(folder := tmp_path / "d", 2)
    content = (file := folder / "u000.wav").read_bytes()
    file.write_bytes(content[:40] + bytes(4) + content[44:])
    uses = {
        "Left out": lambda: opened(KaldiFolder, folder),
        "Scored as silence": lambda: opened(KaldiFolder, folder, training=False),
        "No noise": lambda: opened(KaldiFolder, folder, noise={"path": str(file)}),
        "transcribed as silence": lambda: AudioFiles([str(file)], Features()),
    }
    for fate, use in uses.items():
        said.clear()
        use()
        assert any(all(x in m for x in (fate, "u000", "length of 0")) for m in said.messages)
        assert "too long" not in said.text
    written(folder / "segments", "u000 u000 0 0.1\nu001 u001 0 0.1")
    manifest = written(tmp_path / "cuts.jsonl", json.dumps(cut("a", str(file))))
    for reader, path in ((KaldiFolder, folder), (LhotseCuts, manifest)):
        with pytest.raises(UsageError, match="length of 0"):
            opened(reader, path)


def test_unreadable_noise_is_refused_before_training(tmp_path):
    kaldi_folder(folder := tmp_path / "d", 1)
    with pytest.raises(UsageError, match=r"noise.path has .*hum.wav: it is not readable"):
        opened(KaldiFolder, folder, noise={"path": written(tmp_path / "hum.wav", "text")})


def test_a_supervision_that_overhangs_its_cut_is_named_as_the_cause(tmp_path):
    soundfile.write(tmp_path / "a.wav", spoken("LOW", 0.5), RATE)
    cuts = [cut(name, "a.wav") for name in "ab"]
    cuts[1]["supervisions"][0]["duration"] = 2
    # JSON lines under the other suffix, with a byte order mark.
    path = written(tmp_path / "cuts.json", "\ufeff" + "\n".join(map(json.dumps, cuts)))
    with pytest.raises(
        UsageError, match=r"1 utterance with a supervision that reaches outside.*: b"
    ):
        opened(LhotseCuts, path)
    assert len(opened(LhotseCuts, path, skip_bad=True)) == 1


def test_a_cuts_numbers_may_be_floats_but_not_text_or_beyond_its_audio(tmp_path):
    soundfile.write(tmp_path / "a.wav", spoken("LOW", 0.5), RATE)

    def frames(entry):
        return opened(LhotseCuts, written(tmp_path / "cuts.jsonl", json.dumps(entry)))[0][0]

    entry = cut("a", "a.wav")
    assert frames(json.loads(json.dumps(entry), parse_int=float)).equal(frames(entry))
    with pytest.raises(UsageError, match=r"line 1, .* must be numbers"):
        frames({**entry, "duration": "0.5"})
    longer = {**entry["recording"], "duration": 3, "num_samples": 3 * RATE}
    with pytest.raises(UsageError, match="The audio of a cannot be read"):
        frames({**entry, "duration": 3, "recording": longer})


def test_stored_mfccs_are_never_taken_for_log_mel(tmp_path, said):
    import lhotse

    soundfile.write(wav := tmp_path / "a.wav", spoken("LOW", 0.5), RATE)
    extractors = {
        "mfcc": lhotse.Mfcc(lhotse.MfccConfig(sampling_rate=RATE, num_ceps=20)),
        "fbank": lhotse.Fbank(lhotse.FbankConfig(sampling_rate=RATE, num_filters=20)),
    }
    for name, extractor in extractors.items():
        cuts = lhotse.CutSet([lhotse.MonoCut.from_dict(cut(name, str(wav)))])
        cuts = cuts.compute_and_store_features(extractor, tmp_path / name, progress_bar=False)
        (cuts.drop_recordings() if name == "fbank" else cuts).to_file(tmp_path / f"{name}.jsonl")
    mfcc, fbank = (tmp_path / f"{name}.jsonl" for name in extractors)
    model = opened(LhotseCuts, mfcc).metadata()
    assert "stored kaldi-mfcc features, not log-mel" in said.text
    assert len(opened(LhotseCuts, mfcc, training=False, **model)[0][0]) == 50
    kaldi_folder(tmp_path / "d", 1)
    with pytest.raises(UsageError, match="the model takes kaldi-mfcc features"):
        opened(KaldiFolder, tmp_path / "d", training=False, **model)
    with pytest.raises(UsageError, match="the model takes kaldi-mfcc features"):
        AudioFiles([str(wav)], Features(**model["features"]))
    with pytest.raises(UsageError, match="kaldi-mfcc features among kaldi log-mel ones: mfcc"):
        opened(LhotseCuts, [fbank, mfcc])
    opened(LhotseCuts, mfcc, training=False, **opened(LhotseCuts, fbank).metadata())
    assert "has kaldi-mfcc features, but the model's are kaldi log-mel" in said.text
    computed = opened(LhotseCuts, mfcc, stored_features=False)
    assert computed[0][0].equal(Features(**FEATURES).of(soundfile.read(wav, dtype="float32")[0]))
