"""What rank 0 concludes from the heartbeats."""

import pytest

from hvdtrain.distributed.watchdog.heartbeat import Heartbeat, Limits, verdict

HOSTS = ["a", "a", "b", "b"]
WAITING = Heartbeat(7, "the gradient exchange", idle=99, long_running=False, waiting=True)


def judged(third, unheard=(0, 0, 0, 0)):
    return verdict([WAITING, WAITING, third, WAITING], list(unheard), HOSTS, Limits(60, 600))


@pytest.mark.parametrize(
    "third",
    [Heartbeat(7, "evaluation", idle=5, long_running=False), Heartbeat(7, "saving", idle=599)],
)
def test_long_honest_work_is_not_a_hang(third):
    assert judged(third) is None


@pytest.mark.parametrize(
    ("third", "unheard", "phrase"),
    [
        (Heartbeat(7, "saving", idle=601), [0] * 4, "raise cluster.long_work_timeout"),
        (Heartbeat(7, "logging", 61, False), [0] * 4, "Rank 2 (b) is stuck at step 7, in logging"),
        (WAITING, [0] * 4, "Every rank has waited"),
        (WAITING, [0, 0, 60.4, 59.9], "Ranks 2-3 (b) went silent"),
        (WAITING, [0, 0, 60.4, 59.9], "The host is down"),
        (WAITING, [0, 0, 61, 0], "The process is stopped"),
    ],
)
def test_hang_is_named(third, unheard, phrase):
    assert phrase in judged(third, unheard).report
