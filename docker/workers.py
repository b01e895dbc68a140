"""Start a worker container on every host of a cluster, or stop them.

Each serves ssh on cluster.ssh_port (default 2222) with keys made for this start, so that
horovodrun in one container reaches the others. See docs/docker.md.
"""

import argparse
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from hvdtrain.cli.arguments import Parser, load_config, sources_of
from hvdtrain.config.schema import ClusterConfig
from hvdtrain.errors import JobError, UsageError
from hvdtrain.launch.remote import command_on, on_each, run_on

DEFAULT_PORT = 2222
KEYS = ("host_key", "user_key")
PULL_SECONDS = 3600
START_SECONDS = 180

# The scripts run on the hosts. Users' text reaches them only in variables; see `script`.
CHECK = """
docker version >/dev/null ||
    fail "Docker cannot be used. Install it, start it, and join the group docker."
[ "${user:=$(id -u)}" != 0 ] || fail "Workers do not run as root. Give --user UID:GID."
for folder in "$@"; do
    [ -e "$folder" ] || fail "$folder does not exist. Create it, or mount another folder."
done
if [ -z "$replace" ] && docker container inspect "$name" >/dev/null 2>&1; then
    fail "The container $name exists, and may hold a job. Give --replace to end it."
fi
[ -z "$pull" ] || docker pull --quiet "$image" >/dev/null ||
    fail "$image cannot be pulled. Check its name, and run docker login there."
docker image inspect --format '{{json .RootFS.Layers}}' "$image" 2>/dev/null ||
    fail "The image $image is missing. Give --pull, or copy it with docker save and docker load."
"""

START = """
if [ -z "$user" ]; then
    user=$(id -u):$(id -g)
    for group in $(id -G); do set -- --group-add "$group" "$@"; done
fi
if [ "$device" = cuda ] || { [ "$device" = auto ] && [ -e /dev/nvidiactl ]; }; then
    set -- --gpus all "$@"
    # Docker does not know what --gpus adds, and `systemctl daemon-reload` would take it away.
    for node in /dev/nvidia* /dev/nvidia-caps/*; do
        [ ! -c "$node" ] || set -- --device "$node" "$@"
    done
fi
[ ! -d /dev/infiniband ] || set -- --device /dev/infiniband "$@"

# The outer folder keeps other users out. The container takes a copy, so none is left here.
private=$(mktemp -d)
trap 'rm -rf "$private"' EXIT
umask 022
mkdir "$private/keys"
printf %s "$host_key" >"$private/keys/host_key"
printf %s "$user_key" >"$private/keys/user_key"

[ -z "$replace" ] || docker rm --force "$name" >/dev/null 2>&1 || true
docker run --detach --name "$name" --user "$user" --volume "$private/keys:/keys:ro" "$@" ||
    fail "The container did not start. GPUs need the NVIDIA Container Toolkit."
for _ in $(seq 30); do
    docker exec "$name" ssh -o ConnectTimeout=3 localhost true 2>/dev/null && exit
    [ "$(docker container inspect --format '{{.State.Running}}' "$name")" = true ] || break
    sleep 1
done
docker logs --tail 5 "$name" >&2
fail "The worker's sshd does not answer. If its port is taken, set another cluster.ssh_port."
"""

STOP = """
found=$(docker ps --all --quiet --filter "label=$label" --filter "name=^$name\\$")
[ -z "$found" ] || docker rm --force "$found"
"""


def script(body: str, words: Iterable[str] = (), **variables: str) -> str:
    """Return `body` as a script for sh's standard input, with `words` as its arguments."""
    lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    lines += [shlex.join(["set", "--", *words]), 'fail() { echo "$1" >&2; exit 2; }']
    # The braces stop a command from reading the rest of the script as its input.
    return "\n".join(["set -eu", *lines, f"{{{body}}} </dev/null\n"])


def run_everywhere(
    hosts: Iterable[str], text: str, args: argparse.Namespace, timeout: float = START_SECONDS
) -> dict[str, str]:
    """Return each host's output, or raise one error that names every host that failed."""
    if args.dry_run:
        commands = (shlex.join(command_on(host, ["sh"], args.host_port)) for host in hosts)
        print(*(f"# {command}" for command in commands), text, sep="\n")
        return {}
    results = on_each(hosts, lambda host: run_on(host, ["sh"], args.host_port, timeout, text))
    unreached = " Check that ssh reaches this host without a password; --host-port sets its port."
    problems = [
        f"{host}: {result.stderr.strip()}{unreached if result.returncode == 255 else ''}"
        for host, result in results.items()
        if result.returncode
    ]
    if problems:
        raise UsageError("\n".join(problems))
    return {host: result.stdout for host, result in results.items()}


def refuse_unequal_images(layers: Mapping[str, str], image: str) -> None:
    groups: dict[str, list[str]] = {}
    for host, value in layers.items():
        groups.setdefault(value, []).append(host)
    if len(groups) > 1:
        listed = "; ".join(", ".join(hosts) for hosts in groups.values())
        raise UsageError(
            f"The hosts hold {len(groups)} different images named {image} ({listed}).\n"
            "Give --pull, or copy one to all with docker save and docker load."
        )


def new_keys() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        for key in KEYS:
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", f"{folder}/{key}"]
            try:
                subprocess.run(command, check=True, timeout=60)
            except (OSError, subprocess.SubprocessError) as error:
                raise JobError(f"ssh-keygen failed here: {error}. Install OpenSSH.") from None
        return {key: Path(folder, key).read_text() for key in KEYS}


def parse_mount(text: str) -> tuple[str, str]:
    """Return the path on the host, and the value for Docker's --volume."""
    match = re.fullmatch(r"(/[^:]*)(?::(/[^:]*))?(:ro)?", text)
    if not match:
        raise UsageError(f"Cannot mount {text!r}. Use absolute paths: /HOST[:/CONTAINER][:ro].")
    return match[1], f"{match[1]}:{match[2] or match[1]}{match[3] or ''}"


def docker_arguments(image: str, port: int, volumes: Iterable[str], start_id: str) -> list[str]:
    return [
        *("--network", "host", "--ipc", "host", "--ulimit", "memlock=-1"),
        *("--cap-drop", "ALL", "--security-opt", "no-new-privileges"),
        *("--label", f"hvdtrain.worker={start_id}", "--env", f"HVDTRAIN_SSH_PORT={port}"),
        *(word for volume in volumes for word in ("--volume", volume)),
        *("--", image, "worker"),
    ]


def start(cluster: ClusterConfig, args: argparse.Namespace) -> None:
    hosts, port = cluster.slots(), cluster.ssh_port or DEFAULT_PORT
    if port < 1024 or port == args.host_port:
        raise UsageError(
            f"cluster.ssh_port={port} cannot be the workers' port: they have no root, and share "
            "their hosts' ports.\nChoose a free one from 1024 up. The hosts' own is --host-port."
        )
    if not args.workspace:
        raise UsageError("Runs would be lost with the containers. Give --workspace DIR.")
    mounts = dict.fromkeys(map(parse_mount, [f"{args.workspace}:/workspace", *args.mount]))
    image = args.image or f"hvdtrain:{'cpu' if cluster.device == 'cpu' else 'cuda'}"
    common = {"name": args.name, "user": args.user or "", "replace": "yes" * args.replace}

    check = script(CHECK, [m[0] for m in mounts], image=image, pull="yes" * args.pull, **common)
    layers = run_everywhere(hosts, check, args, PULL_SECONDS if args.pull else START_SECONDS)
    refuse_unequal_images(layers, image)

    start_id = secrets.token_hex(4)
    words = docker_arguments(image, port, [m[1] for m in mounts], start_id)
    keys = dict.fromkeys(KEYS, "(made at each start)") if args.dry_run else new_keys()
    try:
        run_everywhere(hosts, script(START, words, device=cluster.device, **common, **keys), args)
    except JobError:
        # Half a cluster is of no use. The label spares containers that others have started.
        undo = script(STOP, name=args.name, label=f"hvdtrain.worker={start_id}")
        on_each(hosts, lambda host: run_on(host, ["sh"], args.host_port, stdin=undo))
        raise
    if not args.dry_run:
        slots = ",".join(f"{host}:{count}" for host, count in hosts.items())
        print(
            f"Workers are ready on {', '.join(hosts)}. To train, on any of them:\n"
            f"  docker exec -it {args.name} horovodrun -np {sum(hosts.values())} -H {slots} "
            "python -m hvdtrain"
        )


def stop(cluster: ClusterConfig, args: argparse.Namespace) -> None:
    text = script(STOP, name=args.name, label="hvdtrain.worker")
    for host, output in run_everywhere(cluster.slots(), text, args).items():
        print(f"{host}: {'removed' if output.strip() else 'there is no worker'} {args.name}")


def read_arguments(argv: list[str]) -> argparse.Namespace:
    parser = Parser("", __doc__ or "")
    parser.prog = "python docker/workers.py"
    parser.add_config()
    add = parser.add_argument
    add("--workspace", metavar="DIR", help="the hosts' folder for runs; becomes /workspace")
    add("--mount", action="append", default=[], metavar="HOST[:INSIDE][:ro]", help="more folders")
    add("--image", help="default: hvdtrain:cuda, or hvdtrain:cpu with cluster.device=cpu")
    add("--pull", action="store_true", help="pull the image on every host first")
    add("--user", metavar="UID:GID", help="default: your ids and groups on each host")
    add("--name", default="hvdtrain", help="the containers' name (default: hvdtrain)")
    add("--host-port", type=int, metavar="PORT", help="the port of the hosts' own sshd")
    add("--replace", action="store_true", help="end containers of that name, and their jobs")
    add("--stop", action="store_true", help="remove the workers")
    add("--dry-run", action="store_true", help="print the scripts, and contact no host")
    args = parser.read(argv)
    if args.user and not re.fullmatch(r"[1-9]\d*:\d+", args.user):
        parser.error(f"--user {args.user!r} must be numbers and not root, as in 1000:1000")
    if not re.fullmatch(r"[a-zA-Z0-9][\w-]+", args.name, re.ASCII):
        parser.error(f"--name {args.name!r} must be letters, digits, - and _, as in my-job")
    return args


def main(argv: list[str]) -> int:
    try:
        args = read_arguments(argv)
        cluster = load_config(sources_of(args), args.overrides, import_targets=False).cluster
        if not cluster.slots():
            raise UsageError("cluster.hosts is empty. Name a cluster: cluster=three_servers")
        (stop if args.stop else start)(cluster, args)
    except JobError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
