import pytest
from harness import Run, hvdtrain


@pytest.mark.accept
@pytest.mark.timeout(1000)
def test_resnet20_reaches_65_percent_on_the_subset_within_15_minutes(shared, tmp_path):
    root = shared("images/cifar10-subset.tar.gz") / "cifar10"
    settings = ["experiment=cifar10", f"data.root={root}", f"run.dir={tmp_path}"]
    result = hvdtrain(*settings, ranks=2, timeout=900)
    assert result.status == 0, result.output
    accuracy = Run(tmp_path).summary["val"]["accuracy"]
    print(f"accuracy {accuracy:.4f} in {result.seconds:.0f} s")
    assert accuracy >= 0.65
