"""status, profiles and metric writers."""

import gzip
import json

import pytest
from harness import Job, command, hvdtrain, toy, train

from hvdtrain.distributed import tuning


def status(folder):
    return json.loads(hvdtrain("status", folder, "--json").stdout)


@pytest.mark.launches
def test_status_tells_running_paused_dead_and_failed_apart(tmp_path):
    settings = toy("pictures", "model._target_=toys.Faulty", "train.max_steps=100000")
    settings += ["cluster.threads=1", f"run.dir={tmp_path}", "checkpoint.every_steps=50"]
    hvdtrain("status", tmp_path).refused("not a run folder")
    with Job(command(*settings), env={"TOY_PACE": "0.02"}) as job:
        job.until("step 1/")
        with Job(command("status", tmp_path, "--watch")) as watcher:
            watcher.until("Verdict  Compute-bound")
            assert all(
                word in watcher.output for word in (": running", "of 100,000", "ETA", "Best")
            )
            assert hvdtrain("stop", tmp_path).status == job.wait().status == 0
            assert ": paused (hvdtrain stop)" in watcher.wait().stdout
    with Job(command(*settings)) as job:
        job.until("resumes after")
        job.process.kill()
        job.wait()
    assert status(tmp_path)["status"] == "dead"
    step = status(tmp_path)["checkpoint"]
    hvdtrain(*settings, env={"TOY_FAULTS": f"raise:0:{step + 60}"})
    text = hvdtrain("status", tmp_path).stdout
    assert ": failed" in text and "the toy broke" in text
    events = [
        json.loads(line)["event"] for line in (tmp_path / "events.jsonl").read_text().splitlines()
    ]
    assert [e for e in events if e != "checkpoint"] == [
        "started",
        "paused",
        "resumed",
        "resumed",
        "failed",
    ]


@pytest.mark.launches
def test_profile_holds_the_chosen_steps_of_the_chosen_ranks_and_horovods_timeline(tmp_path):
    settings = toy(
        "pictures", "train.max_steps=6", "profile.steps=[3,4]", "profile.ranks=[1]", "batch.size=4"
    )
    settings += ["data.val=null", "profile.timeline=true"]
    folder = train(tmp_path, *settings, ranks=2, launcher="mpi").path / "profile"
    assert sorted(file.name for file in folder.iterdir()) == ["horovod.json", "rank1.json.gz"]
    trace = json.loads(gzip.decompress((folder / "rank1.json.gz").read_bytes()))
    assert sum(event.get("name") == "aten::conv2d" for event in trace["traceEvents"]) == 2
    timeline = json.loads((folder / "horovod.json").read_text())
    assert any(event.get("name") == "ALLREDUCE" for event in timeline)


def test_timeline_is_off_unless_asked_for_and_refused_where_it_cannot_work(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "allow_timeline", lambda: pytest.fail("It slows every sum."))
    settings = toy("pictures", "train.max_steps=2", "data.val=null", "profile.steps=[1,2]")
    for ranks in (None, 2):
        run = train(tmp_path / str(ranks), *settings, ranks=ranks)
        assert [file.name for file in run.path.glob("profile/*")] == ["rank0.json.gz"]
        assert "Warning" not in run.result.output
    monkeypatch.undo()
    settings += ["profile.timeline=true", f"run.dir={tmp_path}/refused"]
    hvdtrain(*settings, "profile.steps=[]").refused("profile.timeline needs", "profile.steps=")
    hvdtrain(*settings).refused("profile.timeline", "one rank")
    # The job that stays alive has started Horovod already.
    hvdtrain(*settings, ranks=2).refused("profile.timeline", "an earlier run")


@pytest.mark.launches
def test_writers_that_raise_or_die_stop_neither_training_nor_other_writers(tmp_path):
    writers = [
        f"log.writers.{name}={{_target_:toys.Diary,file:{tmp_path / name},fault:{fault}}}"
        for name, fault in (("good", "null"), ("bad", "raise"), ("dead", "kill"))
    ]
    settings = toy("pictures", "train.max_steps=3", "log.every_steps=1", "data.val=null")
    run = train(tmp_path / "run", *settings, *writers, ranks=2)
    losses = [[line["step"], line["loss"]] for line in run.steps]
    assert json.loads((tmp_path / "good").read_text()) == [3, *losses, "finished"]
    assert run.result.output.count("log.writers.bad failed (ValueError: the toy broke)") == 1
    assert run.result.output.count("log.writers.dead failed") == 1
