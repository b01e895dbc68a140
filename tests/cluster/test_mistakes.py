"""Each mistake ends within a minute, with one message that names the host and the remedy."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from cluster_jobs import finish, on_hosts
from harness import TESTS, command, toy
from test_images import make_folders

THREE = "cluster.hosts=[server2:1,server3:1,server4:1]"


@pytest.fixture
def attempt(cluster):
    def run(*arguments, words=None, **options):
        settings = [f"run.dir={cluster.private}/run", *arguments]
        result = finish(cluster, words or on_hosts(*settings), timeout=60, **options)
        print(f"ended in {result.seconds:.0f} s")
        return result

    return run


def another_numpy(cluster, host, tmp_path):
    (metadata,) = Path(sysconfig.get_path("platlib")).glob("numpy-*.dist-info/METADATA")
    (tmp_path / "METADATA").write_text("Metadata-Version: 2.1\nName: numpy\nVersion: 1.0\n")
    cluster.mount(host, metadata, tmp_path / "METADATA")


def test_fewer_processes_than_the_cluster_lists(attempt):
    result = attempt(words=on_hosts("cluster=three_servers", slots=2, hosts=["server2"]))
    remedy = "horovodrun -np 24 -H server2:8,server3:8,server4:8 python -m hvdtrain cluster="
    result.refused("24 slots", "2 on server2", "server3 has 0 of 8", remedy)


def test_unreachable_host(cluster, attempt):
    cluster.cut("server3")
    attempt().refused("server3 cannot be reached", "ssh server3 true")


def test_python_is_elsewhere_on_one_host(cluster, attempt):
    cluster.mount("server4", sys.prefix)
    attempt().refused(f"server4 has no {sys.executable}", "hvdtrain setup")


def test_another_package_version_on_one_host(cluster, attempt, tmp_path):
    another_numpy(cluster, "server3", tmp_path)
    attempt().refused("rank 1 (server3), the version of numpy is 1.0", "hvdtrain setup")


@pytest.mark.parametrize(
    ("file", "addition", "phrase"),
    [
        ("toys.py", "# edited\n", "the code of toys"),
        ("conf/model/pictures.yaml", "dropout: 0.5\n", "model.dropout is 0.5"),
    ],
)
def test_another_module_or_config_on_one_host(cluster, attempt, tmp_path, file, addition, phrase):
    (tmp_path / "theirs").write_text((TESTS / file).read_text() + addition)
    cluster.mount("server4", TESTS / file, tmp_path / "theirs")
    attempt(*toy("pictures")).refused("server4", phrase, "opy")


@pytest.mark.parametrize(
    "name", ["OMPI_MCA_coll_tuned_allreduce_algorithm", "HVDTRAIN_RING_FROM_BYTES"]
)
def test_another_choice_of_mpis_algorithms_on_one_host(attempt, name):
    words = on_hosts()
    script = f'[ "$OMPI_COMM_WORLD_RANK" != 2 ] || export {name}=4; exec "$@"'
    at = words.index(sys.executable)
    result = attempt(words=[*words[:at], "sh", "-c", script, "sh", *words[at:]])
    result.refused(f"{name} is 4 on rank 2 (server4), but unset on rank 0 (server2)", "alike")


def test_users_module_or_config_folder_is_missing_on_one_host(cluster, attempt):
    cluster.mount("server3", TESTS)
    cluster.mount("server4", TESTS / "conf")
    result = attempt(*toy("pictures"))
    result.refused("(server3): The config folder", "(server4)", "model=pictures names no config")
    attempt("model._target_=toys.ConvNet", "~model.depth").refused(
        "server3", "No module named 'toys'"
    )


def test_another_data_set_or_none_on_one_host(cluster, attempt, tmp_path):
    root = make_folders(tmp_path / "data")
    settings = ["data=image_folder", f"data.root={root}"]
    other = shutil.copytree(root, tmp_path / "other")
    (other / "train/red/0.png").unlink()
    cluster.mount("server3", root, other)
    attempt(*settings).refused("(server3), data.train is 15 examples", "Copy the same data")
    cluster.mount("server4", root)
    attempt(*settings).refused("(server4)", f"{root}/train", "every host has the files")


def test_unwritable_run_folder(cluster, attempt):
    cluster.sh("server2", f"mount -o remount,ro {cluster.private}")
    attempt().refused(f"server2:{cluster.private}/run cannot be written", "set run.dir")


def test_doctor_names_a_link_at_a_tenth_of_the_speed(cluster, attempt):
    for host in cluster.servers:
        cluster.limit(host, 100 if host == "server3" else 1000)
    result = attempt(words=command("doctor", THREE, "--json"))
    findings = json.loads(result.stdout)["findings"]
    failed = [finding for finding in findings if finding["status"] == "failed"]
    assert result.status == 2 and [finding["check"] for finding in failed] == ["link"] * 2
    assert all(finding["remedy"].endswith("of server3.") for finding in failed)
    assert findings[-1]["check"] == "allreduce" and findings[-1]["status"] == "ok"


def test_doctor_works_when_horovodrun_cannot_start(cluster, attempt, tmp_path):
    cluster.cut("server4")
    cluster.mount("server3", sys.prefix)
    another_numpy(cluster, "server2", tmp_path)
    result = attempt(
        words=command("doctor", "cluster.hosts=[head:1,server2:1,server3:1,server4:1,x:1]")
    )
    failed = [line.split()[:2] for line in result.stdout.splitlines() if " FAILED " in line]
    expected = ["head names", "server2 versions", "server2 names", "server3 python", "server4 ssh"]
    expected += ["x address", "x ssh"]
    assert result.status == 2 and list(map(" ".join, failed)) == expected, result.output
