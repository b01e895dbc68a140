"""The Docker files and the command that starts workers, with stand-ins for docker and ssh."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from harness import execute, train

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
FIRST, SECOND = HOSTS = ("127.0.0.2", "127.0.0.3")

# Runs the command here, with the host's folder in $HOST. A host with no folder is unreachable.
SSH = """#!/bin/sh
options=
while [ "$1" != -- ]; do options="$options $1"; shift; done
export HOST="$HOSTS/$2"
[ -d "$HOST" ] || { echo "Connection refused" >&2; exit 255; }
echo "$options" >"$HOST/ssh"
# A host's NVIDIA devices are in its folder.
sed "s|/dev/nvidia|$HOST/nvidia|g" | sh -c "$3"
"""

# A host's state is files: `image` holds the layers, and `container` the words of `docker run`.
ENGINE = f"""#!{sys.executable} -IS
import json, os, shutil, sys
os.chdir(os.environ["HOST"])
command, words = sys.argv[1], sys.argv[2:]
if command == "image":
    print(open("image").read())
elif command == "pull":
    open("image", "w").write("pulled")
elif command == "run":
    json.dump(words, open("container", "x"))
    (keys,) = [word.split(":")[0] for word in words if word.endswith(":/keys:ro")]
    shutil.copytree(keys, "keys", dirs_exist_ok=True)
elif command in ("container", "exec"):
    sys.exit(os.path.exists("crashes") or not os.path.exists("container"))
elif command == "logs":
    print("Address already in use")
elif command == "ps" and os.path.exists("container"):
    label = next(word[6:] for word in words if word.startswith("label="))
    print("c0ffee" * (label in open("container").read()))
elif command == "rm":
    os.remove("container")
"""


class Hosts:
    def __init__(self, folder: Path):
        self.folder = folder
        for name in ("bin", "tmp", "work", *HOSTS):
            (folder / name).mkdir()
        for name, text in {"ssh": SSH, "docker": ENGINE}.items():
            (folder / "bin" / name).write_text(text)
            (folder / "bin" / name).chmod(0o755)
        for host in HOSTS:
            self.file(host, "image").write_text("layers")

    def file(self, host: str, name: str) -> Path:
        return self.folder / host / name

    def running(self) -> list[str]:
        return [host for host in HOSTS if self.file(host, "container").exists()]

    def values(self, host: str, flag: str) -> list[str]:
        words = json.loads(self.file(host, "container").read_text())
        return [words[index + 1] for index, word in enumerate(words) if word == flag]

    def workers(self, *arguments, user=("--user", "1234:5678")):
        command = [sys.executable, DOCKER / "workers.py", f"cluster.hosts=[{FIRST}:2,{SECOND}:1]"]
        env = {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}", "HOSTS": str(self.folder)}
        env["TMPDIR"] = str(self.folder / "tmp")
        words = [*command, "--workspace", self.folder / "work", *user, *arguments]
        return execute(words, timeout=60, env=env)


@pytest.fixture
def hosts(tmp_path):
    return Hosts(tmp_path)


def test_every_host_gets_a_worker_with_the_same_keys_and_keeps_no_copy(hosts):
    data = hosts.folder / 'it\'s "$HOME" `id` [a] *'
    data.mkdir()
    cluster = ["cluster.ssh_port=2300", "cluster.device=cuda"]
    nodes = {hosts.file(FIRST, name) for name in ("nvidia0", "nvidiactl", "nvidia-uvm")}
    for node in nodes:
        node.symlink_to("/dev/null")
    hosts.file(FIRST, "nvidia-caps").mkdir()
    result = hosts.workers(*cluster, "--host-port=2200", "--mount", f"{data}:/data:ro")
    assert result.status == 0 and f"-np 3 -H {FIRST}:2,{SECOND}:1" in result.stdout, result.output
    for host in HOSTS:
        volumes = hosts.values(host, "--volume")
        assert volumes[1:] == [f"{hosts.folder}/work:/workspace", f"{data}:/data:ro"]
        assert hosts.values(host, "--user") == ["1234:5678"]
        assert hosts.values(host, "--env") == ["HVDTRAIN_SSH_PORT=2300"]
        assert hosts.values(host, "--gpus") == ["all"]
        assert hosts.values(host, "--") == ["hvdtrain:cuda"]
        assert "-p2200" in hosts.file(host, "ssh").read_text()
    assert set(map(Path, hosts.values(FIRST, "--device"))) - {Path("/dev/infiniband")} == nodes
    for key in ("keys/host_key", "keys/user_key"):
        (text,) = {hosts.file(host, key).read_text() for host in HOSTS}
        assert "PRIVATE KEY" in text
    assert not list((hosts.folder / "tmp").iterdir())


def test_a_worker_has_the_ids_and_groups_of_the_user_on_its_host(hosts):
    stand_in = hosts.folder / "bin" / "id"
    stand_in.write_text("#!/bin/sh\ncase $1 in -u) echo 700;; -g) echo 80;; -G) echo 80 90;; esac")
    stand_in.chmod(0o755)
    assert hosts.workers("cluster.device=cpu", user=()).status == 0
    assert hosts.values(FIRST, "--user") == ["700:80"]
    assert sorted(hosts.values(FIRST, "--group-add")) == ["80", "90"]
    assert (hosts.values(FIRST, "--gpus"), hosts.values(FIRST, "--")) == ([], ["hvdtrain:cpu"])

    stand_in.write_text("#!/bin/sh\necho 0")
    hosts.workers("--replace", user=()).refused("do not run as root", "--user")


def test_a_running_worker_ends_only_when_asked(hosts):
    assert hosts.workers().status == 0
    key = hosts.file(FIRST, "keys/user_key").read_text()
    hosts.workers().refused(FIRST, "--replace")
    assert hosts.running() == list(HOSTS)
    assert hosts.workers("--replace").status == 0
    assert hosts.file(FIRST, "keys/user_key").read_text() != key
    assert hosts.workers("--stop").status == 0 and hosts.running() == []


@pytest.mark.parametrize(
    ("fault", "phrases"),
    [
        (shutil.rmtree, ["Connection refused", "--host-port"]),
        (lambda host: (host / "image").unlink(), ["is missing", "--pull"]),
        (lambda host: (host / "image").write_text("other"), ["2 different images", "--pull"]),
        (lambda host: (host / "crashes").touch(), ["already in use", "cluster.ssh_port"]),
    ],
    ids=["unreachable", "no image", "another image", "sshd fails"],
)
def test_one_faulty_host_is_named_and_no_worker_is_left(hosts, fault, phrases):
    fault(hosts.folder / SECOND)
    hosts.workers().refused(SECOND, *phrases)
    assert hosts.running() == [] and not list((hosts.folder / "tmp").iterdir())


def test_pull_makes_the_images_equal(hosts):
    hosts.file(SECOND, "image").write_text("other")
    assert hosts.workers("--pull").status == 0 and hosts.running() == list(HOSTS)


@pytest.mark.parametrize(
    ("argument", "phrase"),
    [
        ("cluster.ssh_port=22", "--host-port"),
        ("cluster.hosts=null", "cluster=three_servers"),
        ("--mount=data", "absolute"),
        ("--mount=/no/such/folder", "/no/such/folder does not exist"),
        ("--user=0:0", "not root"),
        ("--name=.*", "letters"),
    ],
)
def test_wrong_arguments_are_refused(hosts, argument, phrase):
    hosts.workers(argument).refused(phrase)
    assert hosts.running() == []


def test_a_dry_run_contacts_no_host_and_shows_no_key(hosts):
    result = hosts.workers("--dry-run")
    assert result.status == 0 and "docker run" in result.stdout and SECOND in result.stdout
    assert "PRIVATE KEY" not in result.output and not list(hosts.folder.glob("127.*/ssh"))


def test_the_install_script_refuses_an_unknown_device():
    execute([DOCKER / "install.sh"], env={"DEVICE": "rocm"}).refused("rocm", "DEVICE=cuda")


def test_shellcheck_passes_every_script():
    if not (shutil.which("shellcheck") or os.environ.get("CI")):
        pytest.skip("shellcheck is not on PATH: apt install shellcheck")
    scripts = [*DOCKER.glob("*.sh"), *ROOT.glob("hvdtrain/**/*.sh"), ROOT / ".ci/run"]
    result = execute(["shellcheck", *scripts])
    assert result.status == 0, result.output


def test_hadolint_passes_every_dockerfile():
    result = execute(["hadolint", *DOCKER.glob("**/Dockerfile")])
    assert result.status == 0, result.output


def test_the_examples_model_learns_the_digits(tmp_path):
    run = train(tmp_path, "--config-dir", "conf", "model=mlp", cwd=DOCKER / "example")
    assert run.summary["val"]["loss"] < 0.5  # Guessing gives 2.3.
