"""A real Slurm on the test cluster."""

import os
import shutil
import time

import pytest
from cluster_jobs import finish
from harness import AWKWARD, AWKWARD_OVERRIDES, DAWDLING, MARK, Run, command, toy

CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=server[2-3] CPUs=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=15
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""

pytestmark = pytest.mark.skipif(
    not all(shutil.which(name, path=f"{os.defpath}:/usr/sbin") for name in ("slurmctld", "slurmd")),
    reason="needs slurmctld, slurmd, slurm-client and munge",
)


def wait_for(condition, folder, seconds=150):
    end = time.monotonic() + seconds
    while not condition():
        logs = (f"{log}\n{log.read_text()[-3000:]}" for log in folder.rglob("slurm*.log"))
        assert time.monotonic() < end, "\n".join(logs)
        time.sleep(0.5)


def submit(slurm, *arguments):
    """The job outlives this command, so it gets another mark and does not count as left behind."""
    unmarked = ["timeout", 150, "env", f"{MARK}=submitted"]
    return finish(slurm, [*unmarked, *command("launch", *arguments)])


@pytest.fixture
def slurm(cluster, monkeypatch):
    folder = cluster.folder
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = " ".join(
        f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")
    )
    quiet = "</dev/null >/dev/null 2>&1"
    cluster.sh("head", f"/usr/sbin/munged --force --socket={folder}/munge.socket {files} {quiet}")
    cluster.sh("head", f"/usr/sbin/slurmctld {quiet}")
    for host in ("server2", "server3"):
        # As Docker leaves it: one address on every host, which leads to no other.
        cluster.sh(host, "ip link add docker0 type bridge; ip link set docker0 up")
        cluster.sh(host, "ip address add 10.78.0.1/24 dev docker0")
        cluster.sh(host, f"/usr/sbin/slurmd {quiet}")
    wait_for(lambda: cluster.sh("head", "sinfo -h -o '%t %D' || true") == "idle 2\n", folder, 60)
    return cluster


@pytest.mark.timeout(500)
def test_job_trains_saves_before_its_time_limit_and_is_requeued(slurm):
    run = Run(slurm.folder / "my run")
    asked = ["cluster=slurm", "cluster.device=cpu", "cluster.slurm={nodes:2,ranks_per_node:2}"]
    asked += ["cluster.slurm.minutes=2", "cluster.slurm.warn_seconds=60"]
    settings = toy("pictures", *AWKWARD_OVERRIDES, "train.epochs=1000000", f"run.dir='{run.path}'")
    settings += ["data.train.delay=0.1", "batch.size=8", "loader.workers=1"]
    result = submit(slurm, *asked, *settings)
    assert result.status == 0 and "Submitted job 1" in result.stdout, result.output

    log = run.path / "slurm-1.log"
    wait_for(lambda: log.exists() and "back in the queue" in log.read_text(), slurm.folder)
    assert "4 ranks on 2 hosts" in log.read_text() and "(a signal)" in log.read_text()
    paused = run.summary["step"]
    wait_for(lambda: f"resumes after step {paused}" in log.read_text(), slurm.folder)
    assert "Paused" in finish(slurm, command("stop", run.path)).stdout
    wait_for(lambda: not slurm.sh("head", "squeue -h"), slurm.folder, 30)
    assert run.summary["step"] > paused and run.config.model.text == AWKWARD


@pytest.mark.timeout(500)
def test_signal_saves_with_loader_workers_and_preemption_is_not_restarted(slurm):
    run = Run(slurm.folder / "run")
    asked = ["cluster=slurm", "cluster.device=cpu", "cluster.slurm={nodes:2,ranks_per_node:1}"]
    log = run.path / "slurm-1.log"
    result = submit(slurm, *asked, *DAWDLING, f"run.dir={run.path}")
    assert result.status == 0, result.output

    def since(mark, times):
        return "".join(log.read_text().split(mark)[times:]) if log.exists() else ""

    for attempt, phase in enumerate(["in a step", "in an evaluation"], 1):
        wait_for(lambda: phase in since("Run folder: ", 2 * attempt - 1), slurm.folder)  # noqa: B023
        slurm.sh("head", "scancel --batch --signal=USR1 1")
        wait_for(lambda: since("back in the queue", attempt), slurm.folder)  # noqa: B023
        assert (run.summary["status"], run.summary["checkpoint"]) == ("paused", run.summary["step"])
    assert "Traceback" not in log.read_text() and "Error" not in log.read_text()

    wait_for(lambda: "in a step" in since("Run folder: ", 5), slurm.folder)
    slurm.sh("head", "sbatch --partition=urgent --nodes=2 --output=/dev/null --wrap='sleep 100'")
    wait_for(lambda: slurm.sh("head", "squeue -h -j 1 -o %T") == "PENDING\n", slurm.folder)
    assert "not restarted in it" in log.read_text() and "Restart 1" not in log.read_text()


def test_selftest_runs_in_an_allocation(slurm):
    asked = ["cluster=slurm", "cluster.device=cpu", "cluster.slurm={nodes:2,ranks_per_node:1}"]
    words = ["salloc", "--nodes=2", *command("selftest", *asked, "--only", "ranks")]
    result = finish(slurm, words, cwd=slurm.folder)
    assert result.status == 0 and "2 ranks on 2 hosts" in result.stdout, result.output
