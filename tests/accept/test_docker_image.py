"""The CPU image builds and trains. Needs root, buildah and debootstrap, but no Docker engine.

The base is a debootstrapped Debian 12, and containers are namespaces around the built root.
HVDTRAIN_TEST_IMAGES names a folder that keeps layers and Horovod's wheel between runs.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml
from harness import Job, Run, execute

ROOT = Path(__file__).parents[2]
BASE = "localhost/base:12"
SERVICES = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
HOSTS = {f"server{number}": f"192.0.2.{number}" for number in (2, 3, 4)}
UID = 4321  # Not the image's own.

pytestmark = [
    pytest.mark.accept,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(
        os.geteuid() != 0 or not (shutil.which("buildah") and shutil.which("debootstrap")),
        reason="needs root, buildah and debootstrap",
    ),
]


def run(*words, timeout=600, **options) -> str:
    result = execute(words, timeout, **options)
    assert result.status == 0, result.output
    return result.stdout


class Store:
    """buildah, with its images and caches in one folder."""

    def __init__(self, folder: Path):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, *words) -> str:
        places = ["--root", self.folder / "storage", "--runroot", self.folder / "run"]
        env = {"BUILDAH_ISOLATION": "chroot", "TMPDIR": str(self.folder)}
        command = ["buildah", *places, "--storage-driver=overlay", *words]
        return run(*command, cwd=ROOT, env=env, timeout=3000).strip()

    def make_base(self) -> None:
        root = self.folder / "debian"
        shutil.rmtree(root, ignore_errors=True)
        bootstrap = ["debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm"]
        run("unshare", "--mount", *bootstrap, root)
        # The build must trust what this machine trusts, such as a proxy.
        certificates = "usr/local/share/ca-certificates"
        shutil.copytree(f"/{certificates}", root / certificates, dirs_exist_ok=True)
        run("chroot", root, "update-ca-certificates")
        container = self("from", "scratch")
        self("add", container, root, "/")
        self("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
        self("commit", "--rm", container, BASE)
        shutil.rmtree(root)

    @contextlib.contextmanager
    def build(self, tag: str, *arguments):
        self("build", "--layers", "--pull-never", f"--tag={tag}", *arguments)
        config = json.loads(self("inspect", "--type=image", tag))["OCIv1"]["config"]
        container = self("from", "--pull-never", tag)
        try:
            yield Path(self("mount", container)), config
        finally:
            self("rm", container)


class Container:
    """An image's root with its own mounts, processes, hostname and network, as Docker gives."""

    def __init__(self, image, folder: Path, name: str, volumes: dict[str, Path], uid: int):
        (lower, self.config), self.uid, self.root = image, uid, folder / "root"
        for part in ("root", "upper", "work"):
            (folder / part).mkdir(parents=True)
        names = {"localhost": "127.0.0.1", **HOSTS}
        (folder / "hosts").write_text("".join(f"{names[host]} {host}\n" for host in names))
        layers = f"lowerdir={lower},upperdir={folder}/upper,workdir={folder}/work"
        steps = [
            ["hostname", name],
            ["ip", "link", "set", "lo", "up"],
            ["mount", "-t", "overlay", "-o", f"nosuid,{layers}", "none", self.root],
            ["mount", "-t", "proc", "none", self.root / "proc"],
            ["mount", "-t", "sysfs", "-o", "ro", "none", self.root / "sys"],
            ["mount", "--rbind", "/dev", self.root / "dev"],
            ["mount", "-t", "tmpfs", "none", self.root / "dev/shm"],
            ["cp", folder / "hosts", self.root / "etc/hosts"],
            *(["mount", "--bind", volumes[path], f"{self.root}{path}"] for path in volumes),
            ["echo", "ready"],
            ["exec", "sleep", "infinity"],
        ]
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        spaces = ["--mount", "--uts", "--ipc", "--net", "--pid", "--fork", "--kill-child"]
        self.job = Job(["unshare", *spaces, "sh", "-ec", script])

    def __enter__(self):
        self.job.until("ready")
        self.pid = psutil.Process(self.job.process.pid).children()[0].pid
        return self

    def __exit__(self, *error):
        self.job.__exit__(*error)

    def command(self, *words) -> list:
        """Return what runs `words` as `docker exec` would."""
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--uts", "--ipc", "--net", "--pid"]
        user = ["chroot", f"--userspec={self.uid}:{self.uid}", self.root]
        env = ["env", "-i", f"--chdir={self.config['WorkingDir']}", *self.config["Env"]]
        return [*enter, *user, *env, *words]

    def entry(self, *words) -> list:
        """Return what runs `words` as `docker run` would."""
        return self.command(*self.config["Entrypoint"], *(words or self.config["Cmd"]))

    def ip(self, *words) -> None:
        run("nsenter", f"--target={self.pid}", "--net", "ip", *words)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    kept = os.environ.get("HVDTRAIN_TEST_IMAGES")
    store = Store(Path(kept).absolute() if kept else tmp_path_factory.mktemp("images"))
    if BASE not in store("images", "--format={{.Name}}:{{.Tag}}"):
        store.make_base()
    yield store
    store("rm", "--all")  # a build leaves some containers mounted
    subprocess.run(["umount", store.folder / "storage/overlay"], capture_output=True, timeout=60)
    if not kept:
        shutil.rmtree(store.folder)


@pytest.fixture(scope="module")
def image(store):
    settings = store.folder / "pip.conf"
    settings.write_text("[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n")
    arguments = ["--build-arg=DEVICE=cpu", f"--build-arg=CPU_BASE={BASE}"]
    arguments.append(f"--secret=id=pip,src={settings}")
    if os.path.isdir(wheels := os.environ.get("PIP_FIND_LINKS", "")):
        arguments.append(f"--build-context=wheels={wheels}")
    with store.build("hvdtrain:cpu", *arguments, "--file=docker/Dockerfile", ".") as built:
        yield built


def volume(folder: Path, uid: int = UID) -> Path:
    folder.mkdir()
    os.chown(folder, uid, uid)
    return folder


@pytest.fixture(scope="module")
def trial(image, tmp_path_factory):
    """The Compose file's services, on a bridge that only they can see."""
    folder = tmp_path_factory.mktemp("trial")
    volumes = {f"/{name}": volume(folder / name) for name in ("keys", "workspace")}
    with contextlib.ExitStack() as stack:
        hosts = {
            name: stack.enter_context(Container(image, folder / name, name, volumes, UID))
            for name in ("switch", *HOSTS)
        }
        switch = hosts.pop("switch")
        run(*switch.entry(*SERVICES["keys"]["command"]))
        switch.ip("link", "add", "br0", "up", "type", "bridge")
        for name, host in hosts.items():
            switch.ip("link", "add", name, "type", "veth", "peer", "eth0", "netns", host.pid)
            switch.ip("link", "set", name, "master", "br0", "up")
            host.ip("address", "add", f"{HOSTS[name]}/24", "dev", "eth0")
            host.ip("link", "set", "eth0", "up")
            host.config = {**host.config, "Env": [*host.config["Env"], f"ODD={name} '\" $x"]}
            stack.enter_context(Job(host.entry(*SERVICES[name]["command"]))).until("listening")
            run(*host.command(*SERVICES[name]["healthcheck"]["test"][1:]))
        yield hosts["server2"], volumes["/workspace"]


def test_the_image_has_no_keys_no_compiler_and_no_root(image):
    root, config = image
    assert config["User"] == "1000:1000"
    assert not list(root.glob("etc/ssh/*key*")) and not list(root.glob("keys/*"))
    assert not list(root.glob("usr/bin/g++*")) and not (root / "etc/pip.conf").exists()
    folders = [root / name for name in ("etc", "home", "root", "tmp", "var")]
    found = execute(["grep", "-rl", "OPENSSH PRIVATE KEY", *folders])
    assert (found.status, found.output) == (1, "")


def test_three_workers_train_through_their_sshd_as_any_user(trial):
    server2, workspace = trial
    launch = ["horovodrun", "-np", "3", "-H", "server2:1,server3:1,server4:1"]
    print(run(*server2.command(*launch, "python", "-m", "hvdtrain", "run.dir=trial")))
    result = Run(workspace / "trial")
    assert (result.summary["status"], result.summary["world_size"]) == ("finished", 3)
    assert result.summary["val"]["accuracy"] >= 0.96
    environment = json.loads((result.path / "environment.json").read_text())
    assert environment["hosts"] == dict.fromkeys(HOSTS, 1)
    assert (result.path / "summary.json").stat().st_uid == UID


def test_an_ssh_session_has_the_containers_user_and_environment(trial):
    output = run(*trial[0].command("ssh", "server3", 'id -u; command -v python; echo "$ODD"'))
    assert output.splitlines() == [str(UID), "/opt/hvdtrain/bin/python", "server3 '\" $x"]


def test_sshd_offers_no_way_in_but_the_mounted_key(trial):
    for option in ("-oPubkeyAuthentication=no", "-lroot"):
        result = execute(trial[0].command("ssh", option, "server3", "true"))
        assert result.status == 255 and "Permission denied (publickey)." in result.stderr


@pytest.mark.parametrize(
    ("uid", "port", "phrase"),
    [(UID, "2222", "cannot read /keys/host_key"), (0, "2222", "--user"), (UID, "22", "1024")],
)
def test_a_worker_that_cannot_serve_says_why(image, tmp_path, uid, port, phrase):
    with Container(image, tmp_path, "server2", {}, uid) as container:
        container.config = {**image[1], "Env": [*image[1]["Env"], f"HVDTRAIN_SSH_PORT={port}"]}
        execute(container.entry("worker")).refused(phrase)


def test_the_example_trains_its_own_model_as_the_images_user(store, image, tmp_path):
    workspace = volume(tmp_path / "workspace", 1000)
    with (
        store.build("mine", "--build-arg=BASE=hvdtrain:cpu", "docker/example") as example,
        Container(example, tmp_path, "server2", {"/workspace": workspace}, 1000) as container,
    ):
        print(run(*container.entry()))
    (summary,) = workspace.glob("runs/*/summary.json")
    result = Run(summary.parent)
    assert result.summary["status"] == "finished" and "layers.1.weight" in result.weights
    assert result.summary["val"]["loss"] < 0.5  # Guessing gives 2.3.
