"""A cluster on one machine: each host has its own network, hostname, processes, mounts and sshd.

It needs root. Every host lives only as long as a pipe from this process stays open, so nothing
outlasts a crash. No host has a route out, and the user's ssh and Horovod files are not touched.

    python tests/testbed.py [COMMAND ...]     run a command, or a shell, on the launching host
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

SERVERS = ("server2", "server3", "server4")
HEAD = "head"
SSHD = "/usr/sbin/sshd"
_KINDS = ("--net", "--uts", "--mount", "--pid")


def why_unavailable():
    """Return what keeps the cluster from being raised here, or None."""
    if os.geteuid():
        return "the test cluster needs root"
    tools = ("unshare", "nsenter", "ip", "tc", "ssh", "ssh-keygen", SSHD)
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        return f"the test cluster needs {', '.join(missing)} (openssh, iproute2, util-linux)"
    return None


class Cluster:
    """Jobs start on `head`. Hosts share this machine's files, except `private` and TMPDIR."""

    def __init__(self, servers=SERVERS):
        self.servers = tuple(servers)
        self.addresses = {name: f"10.77.0.{n}" for n, name in enumerate((HEAD, *servers), 1)}
        self._holders, self._pids, self._services = [], {}, {}

    def __enter__(self):
        if reason := why_unavailable():
            raise RuntimeError(reason)
        self.folder = Path(tempfile.mkdtemp(prefix="hvdtrain-cluster-"))
        self.private, self.home = self.folder / "private", self.folder / "home"
        # Open MPI names its files there by process id, which the hosts have in common.
        self._temporary = self.folder / "tmp"
        try:
            self._write_files()
            for host in self.addresses:
                self._raise(host)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for holder in self._holders:
            holder.stdin.close()
        for holder in self._holders:
            holder.wait(30)
            holder.stdout.close()
        shutil.rmtree(self.folder)

    def command(self, words, host=HEAD, cwd=None):
        """Return a command that runs `words` on a host, in `cwd` as that host sees it."""
        enter = ["nsenter", f"--target={self._pids[host]}", *_KINDS]
        settings = [
            "env",
            f"--chdir={cwd or os.getcwd()}",
            f"HOME={self.home}",
            f"TMPDIR={self._temporary}",
        ]
        return [*enter, *settings, *map(str, words)]

    def network_of(self, host):
        """Return the start of a command that uses a host's network, and nothing else of it."""
        return ["nsenter", f"--target={self._pids[host]}", "--net"]

    def sh(self, host, script):
        done = subprocess.run(
            self.command(["sh", "-ec", script], host, "/"),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, f"{host}: {script}\n{done.stderr}"
        return done.stdout

    def path(self, host, path):
        """Return where this process can reach a host's view of `path`."""
        return Path(f"/proc/{self._pids[host]}/root{path}")

    def mount(self, host, target, source=None, size="4g"):
        """Show one host another file or folder at `target`, or an empty disk of its own."""
        what = ["--bind", source] if source else ["-t", "tmpfs", "-o", f"size={size}", "tmpfs"]
        self.sh(host, shlex.join(map(str, ["mount", *what, target])))

    def limit(self, host, megabits):
        """Limit a host's link in both directions, or lift the limit with None."""
        for where, device in ((host, "eth0"), (HEAD, host)):
            self.sh(where, f"tc qdisc del dev {device} root 2>/dev/null || true")
            if megabits:
                burst = max(131072, int(megabits * 500))
                rule = f"tbf rate {megabits}mbit burst {burst} latency 100ms"
                self.sh(where, f"tc qdisc add dev {device} root {rule}")

    def cut(self, host):
        """Drop a host's packets as a pulled cable does."""
        self.sh(HEAD, f"ip link set {host} down")

    def destroy(self, host, disk=None):
        """Cut a host off, kill all that runs there and empty a disk. `mend` brings it back."""
        self.cut(host)
        namespace, first = os.readlink(f"/proc/{self._pids[host]}/ns/pid"), self._pids[host]
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_there = os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
                if is_there and process.pid not in (first, *self._services[host]):
                    process.send_signal(signal.SIGKILL)
        folder = shlex.quote(str(disk or self.private))
        self.sh(host, f"sleep 0.1; find {folder} -mindepth 1 -delete")

    def mend(self, host):
        self.sh(HEAD, f"ip link set {host} up")
        for each in self.addresses:
            self.sh(each, "ip neighbour flush all")

    def _write_files(self):
        folder = self.folder
        self.private.mkdir()
        self.home.mkdir()
        self._temporary.mkdir()
        for key in ("host_key", "user_key"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        names = "".join(f"{address} {host}\n" for host, address in self.addresses.items())
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/user_key\nUserKnownHostsFile {folder}/known_hosts\n"
            # The default ones take several times as much of the cores that all hosts share.
            "KexAlgorithms curve25519-sha256\nCiphers aes128-gcm@openssh.com\n"
        )
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
            f"SetEnv HOME={self.home} TMPDIR={self._temporary}\n"
            "Port 22\nPort 2222\nAddressFamily inet\nPidFile none\n"
            "PasswordAuthentication no\nStrictModes no\nUsePAM yes\nMaxStartups 100\n"
        )

    def _raise(self, host):
        folder = shlex.quote(str(self.folder))
        script = f"""
            hostname {host}
            mount --bind {folder}/hosts /etc/hosts
            mount --bind {folder}/ssh_config /etc/ssh/ssh_config
            for own in /run /dev/shm {folder}/private {folder}/tmp ~/.ssh; do
                [ ! -d "$own" ] || mount -t tmpfs tmpfs "$own"
            done
            mkdir /run/sshd
            ip link set lo up
            {SSHD} -f {folder}/sshd_config
            echo up
            cat > /dev/null
        """
        holder = subprocess.Popen(
            ["unshare", *_KINDS, "--mount-proc", "--kill-child", "sh", "-ec", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._holders.append(holder)
        assert holder.stdout.readline() == b"up\n", f"{host} did not start"
        children = Path(f"/proc/{holder.pid}/task/{holder.pid}/children")
        self._pids[host] = pid = int(children.read_text())
        if host == HEAD:
            self.sh(HEAD, "ip link add eth0 type bridge")
        else:
            pair = f"ip link add {host} type veth peer name eth0 netns {pid}"
            subprocess.run(["nsenter", f"-t{self._pids[HEAD]}", "--net", *pair.split()], check=True)
            self.sh(HEAD, f"ip link set {host} master eth0 up")
        self.sh(host, f"ip address add {self.addresses[host]}/24 dev eth0; ip link set eth0 up")
        self._services[host] = [child.pid for child in psutil.Process(pid).children()]


if __name__ == "__main__":
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(__doc__)
        sys.exit()
    with Cluster() as cluster:
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        folder = None if sys.argv[1:] else cluster.private
        if folder:
            print(
                f"You are on {HEAD}, and can reach {', '.join(SERVERS)} by ssh.\n"
                "Each has its own copy of this empty folder, so copy your project here. The folder "
                "is deleted when you exit.\n"
                "To pull a host's cable: ip link set server2 down",
                flush=True,
            )
        status = subprocess.call(cluster.command(sys.argv[1:] or ["bash"], cwd=folder))
    sys.exit(status)
