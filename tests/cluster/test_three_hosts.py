"""Jobs that work on three hosts."""

import json
import sys

import pytest
from cluster_jobs import finish, on_hosts, start
from harness import AWKWARD, AWKWARD_OVERRIDES, TESTS, Run, command, toy, train

COMMAND = "horovodrun -np 24 -H server2:8,server3:8,server4:8 python -m hvdtrain"
THREE = "cluster.hosts=[server2:1,server3:1,server4:1]"


@pytest.mark.timeout(900)
def test_the_readme_command_trains_on_24_ranks(cluster, tmp_path):
    assert f"    {COMMAND}\n" in (TESTS.parent / "README.md").read_text()
    result = finish(cluster, COMMAND.split(), 800, cwd=tmp_path)
    assert result.status == 0, result.output
    (folder,) = tmp_path.glob("runs/*")
    accuracy = Run(folder).summary["val"]["accuracy"]
    print(f"accuracy {accuracy:.4f} in {result.seconds:.0f} s")
    assert accuracy >= 0.96
    environment = json.loads((folder / "environment.json").read_text())
    assert environment["hosts"] == dict.fromkeys(cluster.servers, 8)
    assert all(f"{host}  8 ranks" in result.stdout for host in cluster.servers)
    assert f"server2:{folder}" in result.stdout


@pytest.mark.timeout(900)
def test_exact_run_on_24_ranks_equals_one_rank(cluster, tmp_path):
    settings = ["train.exact=true", "batch.per_step=24", "train.epochs=5"]
    words = [*COMMAND.split(), "cluster=three_servers", *settings, f"run.dir={tmp_path}/many"]
    result = finish(cluster, words, 800)
    assert result.status == 0, result.output
    assert Run(tmp_path / "many").sha == train(tmp_path / "one", *settings).sha


@pytest.mark.parametrize("slots", [(1, 1, 1), (2, 2, 2), (2, 1, 2)], ids=str)
def test_sums_are_right_and_repeat_on_equal_and_unequal_hosts(cluster, slots):
    hosts = ",".join(f"{host}:{n}" for host, n in zip(cluster.servers, slots, strict=True))
    words = ["horovodrun", "-np", sum(slots), "-H", hosts, sys.executable, "cluster/ring_sums.py"]
    result = finish(cluster, words)
    assert result.status == 0 and result.stdout.count("right") == sum(slots), result.output


@pytest.mark.parametrize("slots", [1, 2])
def test_no_host_sends_more_than_a_ring_of_hosts_would(cluster, tmp_path, slots):
    steps, ranks = 20, 3 * slots
    settings = toy("pictures", "model._target_=toys.Wide", "data.val=null", "batch.size=2")
    settings += [f"hooks.link={{_target_:toys.LinkCounter,file:{tmp_path}/sent}}"]
    settings += [f"train.max_steps={2 + steps}", f"run.dir={tmp_path}/run"]
    result = finish(cluster, on_hosts(*settings, slots=slots))
    assert result.status == 0, result.output
    sent = [json.loads((tmp_path / f"sent.{rank}").read_text()) for rank in range(0, ranks, slots)]
    sizes = [(host[-1] - host[1]) / steps / 24e6 for host in sent]  # which leaves out start-up
    print(f"gradient sizes a step: {sizes}")
    ring = 2 * (3 - 1) / 3
    assert all(0.95 * ring < size <= 1.05 * ring for size in sizes), sizes


def test_run_that_only_one_host_can_see_is_stopped_resumed_and_never_restarted(cluster):
    folder = cluster.private / "run"
    run = Run(cluster.path("server2", folder))
    settings = toy("pictures", *AWKWARD_OVERRIDES, "train.epochs=100000", f"run.dir={folder}")
    reach = [THREE, "cluster.ssh_port=2222", "cluster.interface=eth0"]
    with start(cluster, command("launch", *reach, *settings)) as job:
        job.until("step 1/")
        assert finish(cluster, command("stop", f"server2:{folder}")).status == 0
        assert job.wait().status == 0, job.output
    assert run.config.model.text == AWKWARD
    step = run.summary["step"]

    reordered = finish(cluster, on_hosts(*settings, hosts=("server3", "server2", "server4")))
    reordered.refused(f"server2:{folder}", "List server2 first")
    resumed = finish(cluster, on_hosts(*settings, f"train.stop_after={step + 3}"))
    assert f"resumes after step {step:,}" in resumed.output and run.summary["step"] == step + 3
    assert not any(cluster.path(host, folder).exists() for host in ("head", "server3", "server4"))


def test_data_is_prepared_once_for_each_disk(cluster, tmp_path):
    cluster.mount("server4", tmp_path)
    data = ["data.train._target_=toys.Prepared", f"data.train.path={tmp_path}", "train.epochs=1"]
    words = on_hosts(*toy("pictures", *data, f"run.dir={cluster.private}"), slots=2)
    assert finish(cluster, words).status == 0
    assert (tmp_path / "prepared").read_text() == "server2\n"
    assert cluster.path("server4", tmp_path / "prepared").read_text() == "server4\n"


@pytest.mark.timeout(900)
def test_hosts_with_empty_disks_go_from_nothing_to_a_finished_job(cluster):
    work = cluster.private / "work"
    cluster.path("head", work).mkdir()
    for host in cluster.servers:
        for folder in (sys.prefix, TESTS.parent):
            cluster.mount(host, folder, size="8g")
    launch = command("launch", THREE, "train.epochs=1", "run.dir=run")
    finish(cluster, launch, cwd=work).refused(f"server4 has no {sys.executable}", "hvdtrain setup")

    env = {"HVDTRAIN_CACHE": str(cluster.private / "cache")}
    first = finish(cluster, command("setup", THREE), 800, cwd=work, env=env)
    assert first.status == 0 and first.output.count(" is ready. ") == 3, first.output
    again = finish(cluster, command("setup", "cluster.hosts=[server3:1]"), cwd=work, env=env)
    assert again.status == 0 and "Copying" not in again.output
    result = finish(cluster, launch, cwd=work)
    assert result.status == 0, result.output
    assert Run(cluster.path("server2", work / "run")).summary["world_size"] == 3


def test_selftest_needs_no_shared_disk_and_leaves_nothing(cluster):
    words = command("selftest", THREE, "--only", "kill,resume,allreduce")
    result = finish(cluster, words, timeout=280, cwd=cluster.private)
    assert result.status == 0 and "3 checks passed" in result.stdout, result.output
    assert "rank 2 is named" in result.stdout
    assert not any(cluster.sh(host, f"ls -A {cluster.private}") for host in cluster.addresses)
