import json
import os
import shlex
import signal
import subprocess

import psutil
import pytest
import torch
from harness import (
    AWKWARD,
    AWKWARD_OVERRIDES,
    LAUNCHERS,
    Job,
    Run,
    command,
    execute,
    hvdtrain,
    launch,
    toy,
)
from horovod.runner.common.util import safe_shell_exec

from hvdtrain import UsageError
from hvdtrain.cli import main, setup
from hvdtrain.config.checks import to_config
from hvdtrain.distributed import horovod_world
from hvdtrain.launch import slurm
from hvdtrain.launch.attempt import untagged

TWO = ["launch", "cluster.hosts=[localhost:2]", "launch.backoff=0"]
FAULTY = toy("pictures", "model._target_=toys.Faulty", "batch.size=8", "checkpoint.every_steps=2")
ENDLESS = [*FAULTY, "train.epochs=100000"]


@pytest.mark.launches
def test_dry_run_prints_the_command_and_touches_nothing(tmp_path):
    settings = ["cluster=three_servers", "cluster.ssh_port=2222", "cluster.interface=ib0"]
    result = hvdtrain("launch", "--dry-run", *settings, "+cluster.env.A='x y'", cwd=tmp_path)
    words = shlex.split(result.stdout)
    assert {"A=x y", "NCCL_SOCKET_IFNAME=ib0", "cluster=three_servers"} < set(words)
    assert "-np 24 -H server2:8,server3:8,server4:8 --ssh-port 2222" in result.stdout
    assert words[-1].startswith(f"run.dir={tmp_path}/runs/") and not list(tmp_path.iterdir())


def test_slurm_script_asks_for_gpus_and_a_warning_signal(tmp_path):
    settings = ["cluster=slurm", "cluster.slurm.options=['--comment=a $b']", "run.dir='/my 5%'"]
    lines = hvdtrain("launch", "--dry-run", *settings).stdout.splitlines()
    wanted = ["--nodes=3", "--gpus-per-node=8", "--signal=B:USR1@300", "--requeue"]
    wanted += ["--cpus-per-task=8", '--comment="a $b"', '--output="/my 5%%/slurm-%j.log"']
    assert {f"#SBATCH {option}" for option in wanted} < set(lines)
    assert settings[1] in shlex.split(lines[-1])


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        (
            {"slurm": {"memory_gb_per_rank": 1.5}},
            {"gpus-per-node=4", "cpus-per-task=8", "mem=6144M"},
        ),
        ({"ranks_per_gpu": 2}, {"gpus-per-node=2", "cpus-per-task=4"}),
        ({"device": "cpu"}, set()),
        ({"slurm": {"options": ["--cpus-per-gpu=5"]}}, {"gpus-per-node=4", "cpus-per-gpu=5"}),
    ],
)
def test_slurm_is_asked_for_cores_and_memory_beside_each_gpu(settings, asked):
    cluster = to_config({"cluster": settings}).cluster
    cluster.slurm.ranks_per_node = 4
    options = {option.removeprefix("--") for option in slurm.resource_options(cluster)}
    assert options == {"nodes=1", "ntasks-per-node=4", *asked}


def test_build_that_cannot_use_gpus_is_refused_before_the_queue(tmp_path, monkeypatch):
    cluster = to_config({"cluster": {"slurm": {"ranks_per_node": 2}}}).cluster
    monkeypatch.setattr(torch.version, "cuda", None)
    assert main(["launch", "cluster=slurm", f"run.dir={tmp_path}/run"]) == 2
    assert not (tmp_path / "run").exists()
    with pytest.raises(UsageError, match="is a CPU build"):
        slurm.check_build(cluster)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(horovod_world, "has_nccl", lambda: False)
    with pytest.raises(UsageError, match="hvdtrain setup --nccl"):
        slurm.check_build(cluster)


@pytest.mark.parametrize(
    ("settings", "nccl"),
    [(["cluster=slurm"], True), (["cluster=slurm", "cluster.device=cpu"], None), ([], None)],
)
def test_setup_on_a_login_node_builds_with_nccl(monkeypatch, settings, nccl):
    requests = []
    monkeypatch.setattr(setup, "set_up", requests.append)
    assert setup.main(settings) == 0 and requests[0].nccl is nccl


@pytest.mark.parametrize("launcher", ["mpi", "gloo"])
@pytest.mark.launches
def test_horovodrun_keeps_the_interfaces_that_the_user_chose(launcher):
    chosen = {"NCCL_SOCKET_IFNAME": "^docker0,lo", "OMPI_MCA_btl_tcp_if_include": "127.0.0.0/8"}
    result = execute([*LAUNCHERS[launcher], 1, "printenv", *chosen], env=chosen)
    assert untagged(result.stdout).split() == list(chosen.values()), result.output


def test_horovodrun_is_quiet_when_a_shell_ends_just_as_it_is_stopped(monkeypatch):
    terminate = psutil.Process.terminate
    with subprocess.Popen("sleep 60 & echo; wait", shell=True, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        # As an ssh does whose probe of the interfaces is over.
        monkeypatch.setattr(psutil.Process, "terminate", lambda p: (terminate(p), shell.wait()))
        safe_shell_exec.terminate_executor_shell_and_children(shell.pid)
    assert shell.returncode == 0


@pytest.mark.parametrize("launcher", ["mpi", "gloo"])
@pytest.mark.launches
def test_horovodrun_passes_on_output_that_is_not_utf8(launcher):
    result = execute([*LAUNCHERS[launcher], 1, "printf", r"caf\351\nafter\n"], 60)
    assert "after" in result.stdout and "Traceback" not in result.output, result.output


@pytest.mark.usefixtures("each_device")
@pytest.mark.launches
def test_detached_job_outlives_its_shell_with_overrides_unchanged(tmp_path):
    folder = tmp_path / "my run [1]"
    settings = toy("pictures", *AWKWARD_OVERRIDES, "train.epochs=100000", f"run.dir='{folder}'")
    with Job(command(*TWO, "--detach", *settings)) as job:
        assert job.process.wait(60) == 0
        detached = psutil.Process(int(job.output.split("process ")[1].split(".")[0]))
        assert os.getsid(detached.pid) == detached.pid
        job.until(lambda: (folder / "metrics.jsonl").exists(), running=False)
        assert "Paused at step" in hvdtrain("stop", folder).stdout
        job.wait()
    assert (Run(folder).summary["status"], Run(folder).config.model.text) == ("paused", AWKWARD)
    assert "No job is running" in hvdtrain("stop", folder).stdout


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.launches
def test_signal_to_launch_saves_and_exits_0(tmp_path, number):
    with Job(command(*TWO, *ENDLESS, f"run.dir={tmp_path}")) as job:
        job.until("step 1/")
        os.killpg(job.process.pid, number)
        assert job.wait().status == 0, job.output
    summary = Run(tmp_path).summary
    assert (summary["status"], summary["checkpoint"]) == ("paused", summary["step"])


@pytest.mark.launches
def test_second_signal_stops_at_once(tmp_path):
    words = command(*TWO, *ENDLESS, f"run.dir={tmp_path}")
    with Job(words, env={"TOY_FAULTS": "sleep:1:2"}) as job:
        job.until("step 1/")
        job.process.send_signal(signal.SIGINT)
        job.until("Signal again")
        job.process.send_signal(signal.SIGINT)
        result = job.wait(30)
    assert result.status != 0 and "Restart" not in result.output, result.output


@pytest.mark.launches
def test_failed_job_is_restarted_but_not_for_the_same_failure_or_a_config_error(tmp_path):
    settings = [*TWO, *FAULTY, "train.epochs=2"]
    once = {"TOY_FAULTS": "kill:1:8", "TOY_ONCE": str(tmp_path / "marker")}
    healed = hvdtrain(*settings, f"run.dir={tmp_path}/a", env=once)
    assert healed.status == 0 and "resumes after step" in healed.output, healed.output

    always = hvdtrain(*settings, f"run.dir={tmp_path}/b", env={"TOY_FAULTS": "raise:all:5"})
    assert always.status == 1 and always.output.count("Restart ") == 1, always.output
    assert "in the same way at the same step" in always.output

    wrong = launch(*settings, f"run.dir={tmp_path}/c", "model.dropot=1")
    wrong.refused("model.dropout")
    assert "Restart" not in wrong.output


@pytest.mark.launches
def test_doctor_passes_this_host_and_names_missing_data():
    result = launch(
        "doctor", "--json", "cluster.hosts=[localhost:2]", "experiment=cifar10", "data.root=/no"
    )
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)["findings"]}
    assert result.status == 2
    assert [name for name, each in findings.items() if each["status"] != "ok"] == ["data"]
    assert "/no/train" in findings["data"]["detail"] and findings["allreduce"]["value"] > 0


@pytest.mark.launches
def test_doctor_fails_a_global_batch_that_leaves_a_rank_idle():
    result = launch("doctor", "cluster.hosts=[localhost:2]", "batch.size=8", "batch.total=8")
    assert result.status == 2 and "1 of 2 ranks would never work" in result.stdout, result.output
    assert "lower batch.size" in result.stdout
