"""examples/embeddings, on the real model and a few pairs."""

import gzip

from harness import TESTS, train

EXAMPLE = TESTS.parent / "examples/embeddings"
COLOURS = {"red": "rot", "blue": "blau", "black": "schwarz", "yellow": "gelb"}
THINGS = {"dog": "Hund", "horse": "Pferd", "chair": "Stuhl", "tree": "Baum"}


def test_it_learns_to_find_translations(tmp_path, monkeypatch):
    assert len((EXAMPLE / "embeddings.py").read_text().splitlines()) < 80
    for side, (language, form) in enumerate((("en", "The {} is {}."), ("de", "{} ist {}."))):
        lines = [form.format(t[side], c[side]) for t in THINGS.items() for c in COLOURS.items()]
        for split in ("train", "val"):
            (tmp_path / f"{split}.{language}.gz").write_bytes(
                gzip.compress("\n".join(lines).encode())
            )
    monkeypatch.syspath_prepend(EXAMPLE)
    settings = ["--config-dir", EXAMPLE / "conf", "experiment=embeddings", f"data.root={tmp_path}"]
    settings += ["batch.size=4", "batch.total=16", "train.epochs=8", "optim.lr=2e-4"]
    run = train(tmp_path / "run", *settings, "checkpoint.every_steps=8", "checkpoint.keep_best=0")
    assert run.steps[0]["accuracy"] < 0.6 and run.summary["val"]["accuracy"] > 0.9
