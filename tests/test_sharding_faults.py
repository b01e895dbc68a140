"""A sharded job never hangs, and loses nothing."""

import errno
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import LAUNCHERS, TESTS, Job, Run, command, execute, hvdtrain, toy, train
from released import samples
from test_faults import PATIENCE, report_of
from test_sharding import EXACT, FLOATS, LEVELS
from toys import RANK, main_on_unlike_hardware

import hvdtrain as package
from hvdtrain.activity import activity
from hvdtrain.checkpoint.tensor_files import TensorFile


class FullDisk(package.Hook):
    """The disk fills up in the middle of step 2's checkpoint."""

    def on_checkpoint(self, run):
        def write(file, name, tensor):
            if name == "blocks.1.up.weight":
                raise OSError(errno.ENOSPC, "No space left on device")
            self.write(file, name, tensor)

        self.write = getattr(self, "write", TensorFile.write)
        TensorFile.write = write if run.step == 2 else self.write


class Nan(package.Hook):
    """In the last row, which only the last rank holds."""

    def on_step(self, run, metrics):
        if run.step == 2:
            run.task.blocks[1].up.weight.data[-1, -1] = torch.nan


def main_on_two_unlike_hosts():
    """The second host's optimizer rounds differently in step 1."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def drift(optimizer, *_):
        if RANK >= 2 and activity.step == 1:
            for parameter, state in optimizer.state.items():
                parameter.data.add_(1e-3), state["exp_avg"].add_(1e-3)

    with (
        mock.patch("socket.gethostname", lambda: f"host{RANK // 2}"),
        register_optimizer_step_post_hook(drift),
    ):
        sys.exit(main_on_unlike_hardware(sys.argv[1:]))


@pytest.mark.launches
@pytest.mark.parametrize(
    ("level", "fault", "phrase"),
    [("weights", "kill", "died"), ("weights", "hang", "is stuck"), ("optimizer", "raise", "broke")],
)
def test_fault_names_its_rank_and_not_those_that_wait(tmp_path, level, fault, phrase):
    settings = toy("pictures", "model._target_=toys.Faulty", "batch.size=8", "train.epochs=9999")
    settings += [f"train.shard={level}", "train.shard_units=[Conv2d,Linear]"]
    settings += [f"cluster.hang_timeout={PATIENCE}", "cluster.threads=1", f"run.dir={tmp_path}"]
    # Under Gloo, FSDP2's collectives are torch's own, as on GPUs.
    words = command(*settings, ranks=2, launcher="gloo" if fault == "kill" else "mpi")
    with Job(words, env={"TOY_FAULTS": f"{fault}:1:3"}) as job:
        job.until("step 1/")
        began, result = time.monotonic(), job.wait(60)
    report = report_of(result, tmp_path)
    assert report.startswith("Rank 1 ") and phrase in report
    assert job.started + result.seconds - began < PATIENCE + 15


@pytest.mark.parametrize("level", LEVELS)
def test_failed_write_costs_no_checkpoint_and_no_rank_its_place(tmp_path, level):
    settings = [*FLOATS, "hooks.a._target_=test_sharding_faults.FullDisk", "train.max_steps=3"]
    run = train(tmp_path, *settings, f"train.shard={level}", "checkpoint.every_steps=1", ranks=2)
    assert "The checkpoint of step 2 could not be written" in run.result.output
    assert [path.name[-1] for path in run.checkpoints] == ["1", "3"]
    assert not list(tmp_path.glob("checkpoints/.*"))


@pytest.mark.slow
def test_nan_in_one_ranks_shard_is_not_saved(tmp_path):
    settings = [*FLOATS, "hooks.a._target_=test_sharding_faults.Nan", "checkpoint.every_steps=1"]
    result = hvdtrain(*settings, "train.shard=weights", f"run.dir={tmp_path}", ranks=3)
    result.refused("values in blocks.1.up.weight are not finite", "resume_from=1", status=1)
    assert len(Run(tmp_path).checkpoints) == 1


@pytest.mark.launches
def test_unlike_hosts_take_the_first_hosts_shards(tmp_path):
    settings = [*FLOATS, "optim.eps=1e-4", "train.max_steps=3", "checkpoint.every_steps=1"]
    code = "import test_sharding_faults as this; this.main_on_two_unlike_hosts()"
    words = [*LAUNCHERS["mpi"], 4, sys.executable, "-c", code, *settings, "cluster.threads=1"]
    words += ["train.shard=weights", "train.shard_within=host", f"run.dir={tmp_path}/run"]
    result = execute(words)
    assert result.status == 0 and result.output.count("All ranks now take") == 1, result.output
    expected = train(tmp_path / "whole", *settings).weights
    torch.testing.assert_close(Run(tmp_path / "run").weights, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_checkpoint_of_another_shape_is_refused(tmp_path):
    train(tmp_path, *EXACT, "train.stop_after=1")
    changed = ["model.hidden=54", "run.allow_changes=[model]", "train.shard=weights"]
    result = hvdtrain(*EXACT, *changed, f"run.dir={tmp_path}", ranks=2)
    result.refused("does not fit Transformer", "blocks.0.up.weight")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ring", "average", "las", "mmi"])
def test_released_run_goes_on_sharded_as_it_does_unsharded(tmp_path, cache, name):
    runs, stored = [], next(TESTS.glob(f"released/*/{name}/run"))
    step, data = Run(stored).summary["step"], samples.SAMPLES[name].corpus(tmp_path)[0]
    for level in ("none", "optimizer", "weights"):
        copy = Path(shutil.copytree(stored, tmp_path / level))
        words = ["--config-path", copy, f"train.shard={level}", f"train.stop_after={step + 1}"]
        words += data
        runs.append(train(copy, *words, "batch.per_step=4", ranks=2))
    for run in runs[1:]:
        torch.testing.assert_close(run.weights, runs[0].weights, atol=1e-5, rtol=0)


@pytest.mark.launches
def test_job_over_its_memory_limit_is_refused_with_an_override(tmp_path):
    settings = [*FLOATS, "model._target_=transformer.Initialized", "model.width=1024"]
    settings += ["model.hidden=4096", "model.layers=20", f"run.dir={tmp_path}"]
    limited = ["sh", "-c", 'ulimit -d 4000000 && exec "$@"', "sh", *command(*settings, ranks=4)]
    execute(limited).refused("does not fit in memory", "take 4.0 GB", "Set train.shard=")
