"""The tutorial's last part runs as written."""

import manual
import pytest
from harness import Run


@pytest.mark.timeout(900)
def test_the_tutorial_survives_the_loss_of_its_first_host(cluster):
    manual.follow_tutorial_on_three_hosts(cluster)
    summary = Run(cluster.path("server3", cluster.private / "runs/lab")).summary
    assert (summary["status"], summary["world_size"]) == ("finished", 2)
