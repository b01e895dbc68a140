"""Features, augmentation, and the four speech readers."""

import json
import pickle
import random

import kaldi_native_fbank as kaldi
import numpy as np
import pytest
import scipy.signal
import shard_writers
import soundfile
import torch
from speech_writers import FEATURES, RATE, cut, kaldi_folder, opened, spoken

from hvdtrain import UsageError
from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import EpochPlan, Position
from hvdtrain.recipes.speech import KaldiFolder, LhotseCuts, LibriSpeech, LingvoRecords, TdnnLstm
from hvdtrain.recipes.speech.augment import Noise, SpecAugment
from hvdtrain.recipes.speech.features import Features

pytestmark = pytest.mark.usefixtures("cache")


def content(dataset):
    return [
        (frames.tolist(), *names)
        for frames, *names in map(dataset.__getitem__, range(len(dataset)))
    ]


@pytest.mark.parametrize(
    ("rate", "bins", "samples"), [(16000, 80, 12345), (8000, 40, 170), (22050, 23, 9000)]
)
def test_kaldi_features_match_kaldi_native_fbank(rate, bins, samples):
    audio, options = spoken("LOW HIGH MID", 1)[:samples], kaldi.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither = rate, 0
    options.frame_opts.snip_edges = False
    options.mel_opts.num_bins, options.mel_opts.high_freq = bins, -400
    reference = kaldi.OnlineFbank(options)
    reference.accept_waveform(rate, audio.tolist())
    reference.input_finished()
    expected = [reference.get_frame(n) for n in range(reference.num_frames_ready)]
    np.testing.assert_allclose(Features("kaldi", rate, bins).of(audio), expected, atol=2e-3)


def test_lingvo_features_follow_their_definition():
    audio = spoken("LOW HIGH")
    ours = Features("lingvo").of(audio)
    emphasised = scipy.signal.lfilter([1, -0.97], 1, audio * 32768.0)[1:]
    spectrum = abs(np.fft.rfft(emphasised[800:1200] * scipy.signal.get_window("hann", 400), 1024))
    mels = np.log1p(np.arange(513) * 16000 / 1024 / 700)
    edges = np.linspace(np.log1p(125 / 700), np.log1p(7600 / 700), 82)
    expected = [spectrum @ np.interp(mels, edges[n : n + 3], [0, 1, 0]) for n in range(80)]
    np.testing.assert_allclose(ours[5], np.log(expected), atol=1e-3)
    assert ours.shape == (26, 80) and not ours[-1].any()


def test_each_speed_is_an_example_and_other_rates_are_resampled(tmp_path):
    kaldi_folder(tmp_path / "d", 1)
    soundfile.write(tmp_path / "d/u000.wav", np.tile(spoken("LOW", 1), (2, 1)).T, 2 * RATE)
    data = opened(KaldiFolder, tmp_path / "d", speeds=[0.5, 1, 2])
    assert [data.example_name(n) for n in range(3)] == ["u000@0.5", "u000", "u000@2"]
    assert (
        [len(data[n][0]) for n in range(3)] == [100, 50, 25] == list((data.sizes() * 100).round())
    )
    assert data[0][0][50].argmax() == Features(**FEATURES).of(spoken("LOW", 1))[50].argmax()
    assert data[2][0][12].argmax() > data[1][0][25].argmax() > data[0][0][50].argmax()


def test_noise_has_the_asked_ratio_and_masks_keep_their_limits(tmp_path):
    soundfile.write(tmp_path / "hum.WAV", spoken("MID", 0.1), RATE)
    speech = spoken("LOW HIGH")
    added = Noise(str(tmp_path), 1, [12, 12]).mixed_into(speech, RATE) - speech
    assert 10 * np.log10(speech.var() / added.var()) == pytest.approx(12, abs=0.05)
    random.seed(0)
    widths = set()
    for _ in range(200):
        SpecAugment(1, 3, 1, 9, 0.1).apply(masked := (frames := torch.randn(50, 20)).clone())
        widths.add(((masked != frames).all(0).sum().item(), (masked != frames).all(1).sum().item()))
    assert widths == {(bins, steps) for bins in range(4) for steps in range(6)}


def test_the_feature_cache_changes_nothing_and_notices_new_audio(tmp_path):
    kaldi_folder(folder := tmp_path / "d")
    cached = opened(KaldiFolder, folder, cache_features=True)
    assert content(pickle.loads(pickle.dumps(cached))) == (
        before := content(opened(KaldiFolder, folder))
    )
    soundfile.write(folder / "u000.wav", soundfile.read(folder / "u000.wav")[0][::-1], RATE)
    assert content(cached) == before != content(opened(KaldiFolder, folder, cache_features=True))


def test_kaldi_files_as_people_save_them_read_like_clean_ones(tmp_path):
    kaldi_folder(folder := tmp_path / "my data")
    (folder / "segments").write_text(
        "".join(f"u00{n} u00{5 - n} 0.02 {0.19 if n else -1}\n" for n in range(6))
    )
    clean = content(opened(KaldiFolder, folder, training=False))
    assert len(clean[1][0]) == 17
    for name in ("wav.scp", "text", "segments"):
        lines = (folder / name).read_text().replace(" ", " \t").splitlines()
        (folder / name).write_text("\ufeff" + " \r\n\r\n".join([*lines[::-1], lines[0]]))
    assert content(opened(KaldiFolder, folder, training=False)) == clean


def test_what_is_missing_or_unfit_is_listed_by_id_at_indexing(tmp_path, cache, said):
    texts = kaldi_folder(folder := tmp_path / "d", 7)
    (folder / "u000.wav").unlink()
    (folder / "u001.wav").write_text("no audio")
    texts |= {"u003": "", "u004": "LOW " * 30, "extra": "MID"}
    (folder / "text").write_text("".join(f"{k} {v}\n" for k, v in texts.items() if k != "u002"))
    with pytest.raises(UsageError, match=r"(?s)extra.*u000.*u001.*no transcript: u002.*skip_bad"):
        opened(KaldiFolder, folder)
    for kind in ("graphemes", "lexicon"):
        data = opened(KaldiFolder, folder, skip_bad=True, units={"kind": kind})
        assert [name for _, name, _ in content(data)] == ["u005", "u006"]
    assert "empty transcript: u003" in said.text and "max_length: u004" in said.text
    assert all(len(file.read_text().splitlines()) == 4 for file in cache.glob("speech/*.bad"))
    assert len(opened(KaldiFolder, folder, skip_bad=True, training=False)) == 4


def test_commands_run_only_when_allowed(tmp_path):
    soundfile.write(tmp_path / "a.wav", spoken("LOW", 0.5), RATE)
    command = f"touch {tmp_path}/ran; cat {tmp_path}/a.wav"
    (tmp_path / "wav.scp").write_text(f"a {command} |\n")
    (tmp_path / "text").write_text("a LOW\n")
    (tmp_path / "cuts.jsonl").write_text(json.dumps(cut("a", command, "command")))
    readers = [(KaldiFolder, tmp_path), (LhotseCuts, tmp_path / "cuts.jsonl")]
    for reader, path in readers:
        with pytest.raises(UsageError, match=r"line 1, .* shell command.*allow_commands"):
            opened(reader, path)
    assert not (tmp_path / "ran").exists()
    first, second = (content(opened(reader, path, allow_commands=True)) for reader, path in readers)
    assert first == second


def test_lhotse_never_reads_storage_that_unpickles_or_a_url(tmp_path):
    stored = {"type": "fbank", "num_frames": 50, "num_features": 20, "frame_shift": 0.01}
    stored |= {"sampling_rate": RATE, "start": 0, "duration": 0.5, "storage_type": "kaldiio"}
    stored |= {"storage_path": "x", "storage_key": "x"}
    entry = cut("a", "http://127.0.0.1:9/a.wav", "url", features=stored)
    (tmp_path / "cuts.json").write_text(json.dumps([entry]))
    with pytest.raises(UsageError, match=r"type url.*stored as kaldiio are not read"):
        opened(LhotseCuts, tmp_path / "cuts.json")


def test_lhotse_transforms_mixed_cuts_and_stored_features(tmp_path):
    import lhotse

    soundfile.write(tmp_path / "a.wav", spoken("LOW", 0.5), RATE)
    plain = lhotse.MonoCut.from_dict(cut("a", str(tmp_path / "a.wav")))
    cuts = lhotse.CutSet([plain, plain.perturb_speed(1.25), plain.append(plain).with_id("b")])
    cuts.to_file(tmp_path / "audio.jsonl.gz")
    computed = opened(LhotseCuts, tmp_path / "audio.jsonl.gz")
    shapes = [(len(frames), text) for frames, _, text in content(computed)]
    assert shapes == [(50, "low"), (40, "low"), (100, "low low")]
    extractor = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=RATE, num_filters=20))
    stored = cuts.compute_and_store_features(extractor, tmp_path / "features", progress_bar=False)
    stored.drop_recordings().to_file(tmp_path / "stored.jsonl")
    read = opened(LhotseCuts, tmp_path / "stored.jsonl", features=None)
    assert read.metadata()["features"] == {**computed.metadata()["features"], "stored": True}
    for number in range(3):
        assert (read[number][0] - computed[number][0]).abs().mean() < 0.1


def test_lingvo_records_work_with_any_model_and_set_its_features(tmp_path):
    frames = torch.randn(30, 80)
    record = {"uttid": b"a", "transcript": b"low mid", "frames": frames.flatten().tolist()}
    (tmp_path / "train.tfrecords-00000-of-00001").write_bytes(shard_writers.record(record))
    data = opened(LingvoRecords, f"{tmp_path}/train.*", units={"kind": "lexicon"})
    assert content(data) == [(frames.tolist(), "a", "low mid")] and data.shards == [0]
    assert content(opened(LingvoRecords, f"file://{tmp_path}/train.*")) == content(data)
    task = TdnnLstm(**data.metadata(), width=8, layers=1)
    assert task.features.style == "lingvo" and task.loss(data.collate([data[0]]))[0] > 0


FIXTURES = "lhotse-fixtures/test/fixtures"
SAMPLES = [
    (LibriSpeech, "LibriSpeech", 6),
    (KaldiFolder, "kaldi/speechocean762/test", 12),
    (KaldiFolder, "kaldi/mini_librispeech", "shell command"),
    (LhotseCuts, "lhotse-manifests/fsdd_cuts_test.jsonl.gz", 300),
    (LhotseCuts, "lhotse-manifests/librispeech_cuts_test-clean.jsonl.gz", 4),
    (LhotseCuts, "lhotse-manifests/librispeech_recordings_dev-clean.jsonl.gz", "not a cut"),
    (LhotseCuts, "lhotse-manifests/librispeech_supervisions_dev-clean.jsonl.gz", "not a cut"),
    (LhotseCuts, f"{FIXTURES}/libri/cuts.json", 1),
    (LhotseCuts, f"{FIXTURES}/libri/cuts_no_feats.json", "no transcript"),
    (LhotseCuts, f"{FIXTURES}/libri/cuts_no_recording.json", "no transcript"),
    (LhotseCuts, f"{FIXTURES}/libri/audio.json", "not a cut"),
    (LhotseCuts, f"{FIXTURES}/ljspeech/cuts.json", 2),
    (LhotseCuts, f"{FIXTURES}/ami/cuts.json", 1),
    (LhotseCuts, f"{FIXTURES}/mix_cut_test/overlayed_audio_cut_manifest.json", 1),
    (
        LhotseCuts,
        f"{FIXTURES}/lsmix/cuts.000000.jsonl.gz",
        "no recording, and features stored as shar",
    ),
    (LingvoRecords, "tfrecord/mnist", "not in Lingvo's format"),
]


@pytest.mark.parametrize(("reader", "path", "outcome"), SAMPLES)
def test_every_sample_trains_or_is_refused_with_the_reason(shared, reader, path, outcome):
    for name in ("lhotse-fixtures", "lhotse-manifests", "kaldi-dirs", "tfrecord"):
        shared(f"formats/{name}.tar.gz")
    shared("speech/fsdd.tar.gz")
    path = shared("speech/librispeech-sample.tar.gz") / path
    if isinstance(outcome, str):
        with pytest.raises(UsageError, match=outcome):
            opened(reader, path)
        return
    data = opened(reader, path, units={"kind": "lexicon", "stride": 2})
    task = TdnnLstm(**data.metadata(), width=8, layers=1)
    loss, count = task.loss(data.collate([data[number] for number in range(len(data))]))
    loss.backward()
    assert count == outcome and loss > 0 and task.output.weight.grad.isfinite().all()


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 24, 47, 64])
def test_librispeech_is_planned_with_little_padding_or_waiting(ranks):
    chance, count = np.random.default_rng(0), 281_241
    long, short = chance.normal(14.5, 1.3, count), chance.uniform(1.5, 14, count)
    seconds = np.where(chance.random(count) < 0.72, long, short).astype(np.float32)
    used, paid, busy = [], 0, 0
    for step in EpochPlan(count, seconds[:, None], BatchConfig(max_seconds=400), 0).steps(
        Position(ranks)
    ):
        costs = [seconds[m.examples].max() * len(m.examples) for m in step.microbatches]
        used += [example for microbatch in step.microbatches for example in microbatch.examples]
        paid, busy = paid + float(max(costs)) * ranks, busy + float(sum(costs))
        if step.ends_epoch:
            break
    padding, waiting = 1 - seconds.sum(dtype=float) / busy, 1 - busy / paid
    print(f"{ranks} ranks: padding {padding:.2%}, waiting {waiting:.2%}")
    assert sorted(used) == list(range(count)) and padding < 0.05 and waiting < 0.05
