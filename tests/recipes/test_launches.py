"""What the speech and translation recipes ask of a GPU, counted on the stand-in."""

import json
import sys

import launches
import pytest
from harness import execute, train

pytestmark = pytest.mark.usefixtures("standin_gpus", "cache")

COUNTS = """
import json, torch
from standin import traffic
x, layer = torch.ones(3, 2, device="cuda"), torch.nn.LSTM(2, 2).cuda()
state = x[:1], x[1:2]
def count(action):
    traffic.launches.clear(), traffic.unpinned.clear()
    action()
    print(json.dumps([traffic.launches, traffic.unpinned]))
count(lambda: (x.T[0], torch.empty_like(x), x[:0] + 1))
count(lambda: (x + x).tanh_())
count(lambda: torch.ones(4).pin_memory().to("cuda", non_blocking=True))
count(lambda: torch.ones(4).to("cuda", non_blocking=True))
count(lambda: torch.autograd.grad(layer(x, state)[0], layer.weight_hh_l0, x))
"""

SEARCHES = """
import json, torch
from standin import device
from hvdtrain.recipes import made_up, speech, translation

torch.manual_seed(0)
pairs, heard = made_up.Pairs(6, 9, 12), made_up.Utterances(6, 0.6, {})
gnmt = translation.GNMT(**pairs.metadata(), width=8, init="small")
las = speech.ListenAttendSpell(**heard.metadata(), width=8, layers=1, channels=2, init="small")
source = pairs.collate([pairs[n] for n in range(6)])["source"]
spoken, limits = heard.collate([heard[n] for n in range(6)]), torch.tensor([9, 3, 0, 12, 3, 7])
torch.set_grad_enabled(False)
for task, last, encoded in (
    (gnmt, gnmt.classifier, gnmt.eval().encode(source)),
    (las, las.output, las.eval().encode(spoken)),
):
    last.weight.mul_(20), last.bias[task.search.end].sub_(20)
    expected, rows = task.best_tokens(encoded, limits), []
    task.cuda()
    given = type(encoded)(*(part.cuda() for part in encoded)), limits.cuda()
    last.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    device.waits.clear()
    print(json.dumps([expected, task.best_tokens(*given), rows, len(device.waits)]))
"""


def printed(script):
    result = execute([sys.executable, "-c", script])
    assert result.status == 0, result.output
    return list(map(json.loads, result.stdout.splitlines()))


def test_stand_in_counts_kernels_and_unpinned_copies_but_not_views():
    assert printed(COUNTS) == [
        [{}, []],
        [{"add": 1, "tanh_": 1}, []],
        [{"copy_": 1}, []],
        [{"copy_": 1}, [[4]]],
        [{"cudnn_rnn": 1, "cudnn_rnn_backward": 1}, []],
    ]


@pytest.mark.parametrize(
    ("name", "limit"), [("librispeech_mmi", 2500), ("librispeech_grapheme", 7000)]
)
def test_a_full_size_step_stays_within_its_launches(tmp_path, name, limit):
    step = launches.in_step(train(tmp_path, *launches.settings(name)).path)
    # The full widths add up to 41.
    assert limit / 2 < step["launches"] <= limit - 41 and step["unpinned"] == []


def test_beam_search_reads_the_device_once_a_token():
    gnmt, las = printed(SEARCHES)
    for expected, found, rows, waits in (gnmt, las):
        assert found == expected and len(set(map(len, found))) > 3
        assert waits == len(rows) and len(set(rows)) > 3  # finished sentences leave the batch
