"""examples/embeddings on all of Multi30k. With --on=cuda it takes a minute or two."""

import gzip

import pytest
import torch
import transformers
from harness import TESTS, train

pytestmark = [pytest.mark.accept, pytest.mark.timeout(7200)]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def retrieval(folder, weights=None):
    """Return the share of English sentences whose nearest German one is their translation."""
    model = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False).eval()
    tokenizer, sides = transformers.AutoTokenizer.from_pretrained(MODEL), []
    if weights:
        model.load_state_dict({n[6:]: w for n, w in weights.items() if n.startswith("model.")})
    for language in ("en", "de"):
        lines = gzip.decompress((folder / f"val.{language}.gz").read_bytes()).decode().splitlines()
        tokens = tokenizer(lines, padding=True, truncation=True, max_length=64, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        means = (model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
        sides.append(means / means.norm(dim=1, keepdim=True))
    return ((sides[0] @ sides[1].T).argmax(1) == torch.arange(len(lines))).float().mean().item()


@pytest.mark.parametrize("pairs", [16, 256])
def test_tuning_improves_english_to_german_retrieval(tmp_path, shared, pairs):
    folder = shared("translation/multi30k")
    settings = ["--config-dir", "conf", "experiment=embeddings", f"data.root={folder}"]
    settings += [f"batch.size={min(pairs, 32)}", f"batch.total={pairs}", "cluster.threads=2"]
    run = train(tmp_path, *settings, cwd=TESTS.parent / "examples/embeddings", timeout=7000)
    before, after, val = retrieval(folder), retrieval(folder, run.weights), run.summary["val"]
    print(f"{pairs} pairs a step: {before:.1%} before, {after:.1%} after; {val}")
    assert val["accuracy"] == pytest.approx(after, abs=0.003) and after > max(0.9, before + 0.3)
