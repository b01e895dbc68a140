"""Small speech corpora in which each word is a tone."""

import random

import numpy as np
import soundfile

TONES = {"LOW": 400, "MID": 1100, "HIGH": 2400}
RATE = 8000
FEATURES = {"sample_rate": RATE, "bins": 20}


def spoken(text, seconds=0.25):
    time, random = np.arange(int(seconds * RATE)) / RATE, np.random.default_rng(len(text))
    tones = [np.sin(2 * np.pi * TONES[w] * time) * np.hanning(len(time)) for w in text.split()]
    samples = np.concatenate(tones) / 2
    return (samples + random.normal(0, 0.01, len(samples))).astype(np.float32)


def kaldi_folder(folder, count=6, seed=0):
    """Write a Kaldi folder with relative paths. Returns its transcripts by id."""
    folder.mkdir(parents=True)
    chance = random.Random(seed)
    texts = {
        f"u{n:03d}": " ".join(chance.sample(list(TONES), chance.randint(1, 3)))
        for n in range(count)
    }
    for name, text in texts.items():
        soundfile.write(folder / f"{name}.wav", spoken(text, chance.uniform(0.2, 0.3)), RATE)
    (folder / "wav.scp").write_text("".join(f"{name} {name}.wav\n" for name in texts))
    (folder / "text").write_text("".join(f"{name} {text}\n" for name, text in texts.items()))
    return texts


def opened(reader, path, **settings):
    dataset = reader(path, **{"training": True, "features": FEATURES, **settings})
    dataset.prepare()
    return dataset


def cut(name, source, kind="file", **changes):
    sources = [{"type": kind, "channels": [0], "source": source}]
    recording = {
        "id": name,
        "sources": sources,
        "sampling_rate": RATE,
        "num_samples": 4000,
        "duration": 0.5,
    }
    span = {"id": name, "start": 0, "duration": 0.5, "channel": 0}
    said = [{**span, "recording_id": name, "text": "LOW"}]
    return {**span, "supervisions": said, "recording": recording, "type": "MonoCut", **changes}
