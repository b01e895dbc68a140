"""What would leave a GPU idle outside a step: saves, starting weights and loading."""

import json

import psutil
import pytest
import torch
from harness import Run, toy, train
from safetensors.torch import load_file
from traffic import traffic

from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.distributed.software import has_fsdp2

WATCHED = toy("transformer", "hooks.traffic._target_=traffic.Traffic", "optim=adamw")
WATCHED += ["batch.size=3", "batch.per_step=3", "train.max_steps=4", "train.ema_decay=0.9"]
WATCHED += ["train.exact=true", "optim.fused=false", "loader.workers=0", "model.dropout=0"]
WATCHED += ["checkpoint.every_steps=1", "checkpoint.keep_last=4", "eval.every_steps=2"]
WATCHED += ["model.layers=2", "data.val.count=4"]


def contents(run):
    files = (file for folder in run.checkpoints for file in sorted(folder.glob("*.safetensors")))
    return [{name.split("#")[0]: t for name, t in load_file(file).items()} for file in files]


def state_bytes(run):
    """Of the last checkpoint, without Adam's step counts."""
    return sum(t.nbytes for file in contents(run)[-2:] for t in file.values() if t.dim())


def scores(run):
    found = (line["val"] for line in run.lines if "val" in line)
    return [{name: each[name] for name in ("a/loss", "b/loss", "b/id")} for each in found]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    settings = [*WATCHED, "hooks.traffic=null", "cluster.device=cpu"]
    return train(tmp_path_factory.mktemp("cpu"), *settings)


@pytest.mark.usefixtures("standin_gpus")
def test_save_waits_once_for_its_copy_in_memory_that_is_pinned_once(tmp_path, on_cpu):
    # The writer is so late that each save would overwrite what it has yet to read.
    run = train(tmp_path / "run", *WATCHED, "hooks.traffic.late=0.5")
    torch.testing.assert_close(contents(run), contents(on_cpu), rtol=0, atol=0)
    found = traffic(run)
    copying = {"divergence.py": 1, "staging.py": 1}
    # A step that is evaluated is saved again with its score, if its tensors are still the same.
    comparing = {"divergence.py": 1, "format.py": 1}
    assert [save["waits"] for save in found["saves"]] == [copying, copying, comparing] * 2
    (size,) = found["registered"]
    assert state_bytes(run) == found["saves"][0]["pinned"] <= size < 1.1 * state_bytes(run) + 2**20
    pinned, pageable = found["batches"]
    assert pinned >= 4 * 3 + 2 * 2 and not pageable


@pytest.mark.usefixtures("standin_gpus")
def test_save_goes_on_without_pinned_memory(tmp_path, on_cpu, monkeypatch):
    monkeypatch.setenv("STANDIN_PINNABLE_BYTES", "1000")
    run = train(tmp_path / "run", *WATCHED)
    assert run.result.output.count("cannot be pinned for saves") == 1
    torch.testing.assert_close(contents(run), contents(on_cpu), rtol=0, atol=0)


@pytest.mark.usefixtures("standin_gpus")
def test_weights_travel_on_the_device_and_shards_are_saved_with_one_wait(tmp_path, on_cpu):
    levels = ["none", "optimizer", "weights"][: 3 if has_fsdp2() else 2]
    sweep = ["-m", *WATCHED, f"train.shard={','.join(levels)}"]
    runs = [Run(tmp_path / str(number)) for number in range(len(levels))]
    train(tmp_path, *sweep, "train.stop_after=2", ranks=3)
    for run in runs:
        assert {kind for kind, size in traffic(run)["broadcasts"] if size > 1000} == {"cuda"}
    assert len(traffic(runs[0])["broadcasts"]) == 1

    train(tmp_path, *sweep, ranks=2)
    # The weights, the average and the moments. Adam's step counts stay on the host.
    large = [(kind, size) for kind, size in traffic(runs[0])["broadcasts"] if size > 1000]
    assert [kind for kind, _ in large] == ["cuda"] * 3
    assert sum(size for _, size in large) >= state_bytes(on_cpu)
    for run in runs:
        torch.testing.assert_close(contents(run), contents(on_cpu), rtol=0, atol=0)
        for rank in (0, 1):
            for save in traffic(run, rank)["saves"]:
                assert set(save["waits"].values()) == {1} and len(save["waits"]) <= 4, save
    for run in runs[1:]:
        shares = [traffic(run, rank)["saves"][0]["pinned"] for rank in (0, 1)]
        assert sum(shares) == traffic(runs[0])["saves"][0]["pinned"] < 6 * min(shares)


def test_one_changed_bit_or_type_tells_two_states_apart():
    weights = {"w": torch.zeros(5, 3).T, "empty": torch.ones(0), "nan": torch.tensor(torch.nan)}
    saved = Snapshot.of(weights, {})
    assert saved.has_tensors_of(Snapshot.view(weights, {}))
    for other in (-weights["w"], weights["w"].int(), weights["w"].T):
        assert not saved.has_tensors_of(Snapshot.view({**weights, "w": other}, {}))


@pytest.mark.launches
def test_evaluations_keep_one_set_of_workers_and_replace_it_if_one_is_killed(tmp_path):
    sets = "{a:{_target_:traffic.Signed,count:9},b:{_target_:traffic.Signed,count:14}}"
    settings = toy("pictures", "model._target_=traffic.Witness", "~data.val", f"+data.val={sets}")
    settings += ["batch.size=2", "batch.per_step=2", "train.exact=true"]
    settings += ["train.max_steps=4", "eval.every_steps=1", "train.ema_decay=0.9"]
    alone = train(tmp_path / "alone", *settings)
    settings += ["hooks.readers._target_=traffic.Readers", "loader.workers=2"]
    # This job stays alive, so that its end cannot be what ends the workers.
    run = train(tmp_path / "run", *settings, "hooks.readers.kills=2", ranks=2)
    first, second, third, fourth = json.loads((run.path / "readers.json").read_text())
    assert first == second != third == fourth and len(first) == len({*first} ^ {*third}) == 4
    assert not psutil.wait_procs(
        [psutil.Process(pid) for pid in {*first, *third} if psutil.pid_exists(pid)], 10
    )[1]
    assert scores(run) == scores(alone) and len(scores(run)) == 4


@pytest.mark.launches
def test_workers_follow_a_set_that_changes_between_evaluations(tmp_path):
    settings = toy("centre", "++data.val={_target_:traffic.Levels}", "optim.lr=1e-9")
    settings += ["hooks.raise._target_=traffic.RaiseLevel", "train.max_steps=2"]
    run = train(tmp_path, *settings, "eval.every_steps=1", "loader.workers=1")
    assert [line["val"]["loss"] for line in run.lines if "val" in line] == pytest.approx([25, 100])


def test_one_tensor_under_two_names_is_staged_twice():
    weights = Snapshot.view(dict.fromkeys("ab", torch.zeros(3)), {}).weights
    assert weights["a"] is not weights["b"]
