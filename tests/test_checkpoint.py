import json
import math

import numpy as np
import pytest
import torch

from hvdtrain import UsageError
from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.lineage import Identity
from hvdtrain.checkpoint.manifest import VERSION
from hvdtrain.checkpoint.recovery import Recovery
from hvdtrain.checkpoint.retention import to_keep
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.checkpoint.store import Store
from hvdtrain.config.schema import CheckpointConfig


def snapshot(step):
    return Snapshot.of({"weight": torch.full((3,), float(step))}, {"step": step})


def filled(folder, *steps):
    store = Store(folder, "run")
    for step in steps:
        store.add(step, snapshot(step), {})
    return store


def to_resume(store):
    (folder := RunFolder(store.folder.parent)).mark_as_run(Identity("run"))
    return Recovery(folder, []).read(None, None)


def test_nested_state_comes_back_whole(tmp_path):
    shared = torch.arange(6.0).view(2, 3).T
    model = {"a": shared, "tied": shared, "flag": torch.tensor(True), "_extra_state": {"n": 1}}
    state = {
        "keys": {1: (2, [3.5]), None: {"x"}},
        "raw": b"\0\xff",
        "worst": -math.inf,
        "none": b"",
    }
    more = {"half": torch.ones(2, dtype=torch.bfloat16), "array": np.arange(3)}
    layout.write(tmp_path, Snapshot.of(model, {**state, **more}), {"step": 1})
    model_back, state_back = layout.read(tmp_path).unpack()
    assert model_back.pop("_extra_state") == model.pop("_extra_state")
    torch.testing.assert_close(model_back, model)
    torch.testing.assert_close({name: state_back.pop(name) for name in more}, more)
    assert state_back == state
    assert layout.weights_sha256(model_back) == layout.weights_sha256(model)


def test_state_that_would_need_pickle_is_refused_by_name():
    with pytest.raises(UsageError, match=r"state.hook.clock is a object"):
        Snapshot.of({}, {"hook": {"clock": object()}})


@pytest.mark.parametrize("name", [*layout.FILES, layout.MANIFEST])
@pytest.mark.parametrize("damage", ["cut", "gone", "flip"])
def test_damaged_newest_is_set_aside_for_the_one_before(tmp_path, name, damage):
    store = filled(tmp_path, 1, 2)
    file = store.path(2) / name
    data = file.read_bytes()
    file.write_bytes(
        data[:-5] if damage == "cut" else data[:-12] + bytes([data[-12] ^ 1]) + data[-11:]
    )
    if damage == "gone":
        file.unlink()
    assert to_resume(store).unpack()[1] == {"step": 1}
    assert store.steps() == [1] and store.path(2).with_suffix(".damaged-1").is_dir()


def test_no_good_checkpoint_is_refused_every_time(tmp_path):
    store = filled(tmp_path, 1)
    (store.path(1) / layout.WEIGHTS).write_bytes(b"")
    for _ in range(2):
        with pytest.raises(UsageError, match=r"Every checkpoint .* is damaged"):
            to_resume(store)


def test_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    store = filled(tmp_path, 1, 2)
    (store.path(2) / layout.MANIFEST).write_text(json.dumps({"format": VERSION + 1}))
    with pytest.raises(UsageError, match="Upgrade"):
        to_resume(store)
    assert store.steps() == [1, 2]


def test_a_checkpoint_that_any_rule_keeps_is_kept():
    scores = {10: 0.2, 20: 0.9, 30: None, 40: 0.9, 50: 0.1, 100: 0.3}
    rules = CheckpointConfig(keep_last=1, keep_best=1, keep_every=30)
    assert to_keep(scores, rules, "max") == {100, 20, 30}
    assert to_keep(scores, rules, "min") == {100, 50, 30}
