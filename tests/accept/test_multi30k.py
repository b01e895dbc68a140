import gzip
import json

import pytest
from harness import execute, hvdtrain, train


@pytest.mark.accept
@pytest.mark.timeout(2700)
@pytest.mark.usefixtures("cache")
def test_gnmt_small_reaches_30_bleu_within_30_minutes(shared, tmp_path):
    def files(split):
        return [shared(f"translation/multi30k/{split}.{side}.gz") for side in ("en", "de")]

    def path(key, split):
        return "data.{}.path=[{},{}]".format(key, *files(split))

    settings = ["experiment=gnmt_small", path("train", "train"), path("val", "val")]
    run = train(tmp_path / "run", *settings, ranks=2, timeout=1800)
    scores = []
    for ranks in (None, 2, 3):
        output = hvdtrain("eval", run.path, path("val", "test_2016_flickr"), ranks=ranks).stdout
        scores.append(json.loads(output[output.index("{") :])["bleu"])
    print(f"BLEU {scores} after {run.result.seconds:.0f} s")
    assert scores[0] >= 30 and len(set(scores)) == 1

    source, reference = files("test_2016_flickr")
    assert hvdtrain("predict", run.path, source, "-o", tmp_path / "out", ranks=2).status == 0
    (tmp_path / "ref").write_bytes(gzip.decompress(reference.read_bytes()))
    scored = execute(
        ["sacrebleu", tmp_path / "ref", "-i", tmp_path / "out", "-lc", "-b", "-w", "4"]
    )
    assert float(scored.stdout) == pytest.approx(scores[0], abs=1e-4)
