"""Ask git which code a job runs: the commit, and what differs from it. Nothing is changed."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from typing import IO, Any

# Bytes of one changed file, and of the whole patch.
_LARGEST_FILE, _LARGEST_PATCH = 2**20, 2**22
_MOST_UNTRACKED, _MOST_NAMED, _SECONDS = 200, 100, 30
_SOURCES = [f"*.{end}" for end in ("py", "pyx", "sh", "c", "cc", "cpp", "h", "cu", "cuh")]
# Not every YAML file, since run folders hold many.
_SOURCES += [":(glob)**/conf/**/*.yaml"]
# git takes a file above the threshold for a binary one, and so does not compare its lines.
_SETTINGS = (
    "core.fsmonitor=false",
    "core.quotePath=false",
    f"core.bigFileThreshold={_LARGEST_FILE}",
)
# A patch that `git apply` takes, whichever diff programs and formats the user has configured.
_PLAIN = ("-p", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames")
_PREFIXES = ("--src-prefix=a/", "--dst-prefix=b/")
_OVERRIDING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_DIFF_OPTS")
_HEADER = b"diff --git "


class GitError(Exception):
    """git is missing, has failed or has taken too long."""


def describe(folders: list[str]) -> dict[str, Any]:
    """Return the commit of the first of `folders` that is in a repository."""
    problems = []
    for folder in folders:
        try:
            root = _ask(folder, "rev-parse", "--show-toplevel")
            break
        except GitError as error:
            problems.append(error)
    else:
        raise problems[0]
    remotes = _ask(root, "remote").splitlines()
    remote = "origin" if "origin" in remotes else next(iter(remotes), None)
    url = remote and _ask(root, "config", "--get", f"remote.{remote}.url", may_fail=True)
    return {
        "root": root,
        "commit": _ask(root, "rev-parse", "--verify", "--quiet", "HEAD", may_fail=True) or None,
        "branch": _ask(root, "symbolic-ref", "--short", "--quiet", "HEAD", may_fail=True) or None,
        "remote": without_credentials(url) if url else None,
    }


def changes(root: str, commit: str | None) -> tuple[bytes, dict[str, Any]]:
    """Return a patch from `commit` to the working tree, untracked source files included.

    The facts that come with it name the changed files that are binary or too large for it.
    """
    patch, left_out = bytearray(), []

    def add(*command: str, may_fail: bool = False) -> None:
        with _output(root, *command, may_fail=may_fail) as output:
            for name, part in _by_file(output):
                if b"\nBinary files " in part or len(patch) + len(part) > _LARGEST_PATCH:
                    left_out.append(name)
                else:
                    patch.extend(part)

    base = commit or _ask(root, "hash-object", "-t", "tree", os.devnull)
    add("diff-index", *_PLAIN, base, "--")
    others = "ls-files", "-z", "--others", "--exclude-standard"
    found = _ask(root, *others, "--", *_SOURCES, ":(exclude)*-packages/*").split("\0")
    untracked = sorted(filter(None, found), key=lambda name: (name.count("/"), name))
    for name in untracked[:_MOST_UNTRACKED]:
        # The status is 1 whenever there is a difference.
        add("diff", "--no-index", *_PLAIN, *_PREFIXES, "--", os.devnull, name, may_fail=True)
    left_out += untracked[_MOST_UNTRACKED:]
    facts = {"left_out": left_out[:_MOST_NAMED], "left_out_count": len(left_out)}
    return bytes(patch), {"changed": bool(patch or left_out), **facts}


def without_credentials(url: str) -> str:
    """Drop the user and the query from a URL, since either may be a token."""
    url = re.sub(r"(://)[^/]*@|(://)[^/]*:[^/]*[^/\d][^/]*/\S*?@", r"\1\2", url)
    return url.partition("?")[0]


def _by_file(patch: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    lines: list[bytes] = []
    while True:
        line = patch.readline()
        if lines and (not line or line.startswith(_HEADER)):
            both = os.fsdecode(lines[0].removeprefix(_HEADER)).rstrip("\n")  # a/NAME b/NAME
            yield both[: len(both) // 2].strip('"')[2:], b"".join(lines)
            lines = []
        if not line:
            return
        lines.append(line)


def _ask(folder: str, *command: str, may_fail: bool = False) -> str:
    with _output(folder, *command, may_fail=may_fail) as output:
        return os.fsdecode(output.read()).removesuffix("\n")


@contextlib.contextmanager
def _output(folder: str, *command: str, may_fail: bool) -> Iterator[IO[bytes]]:
    variables = {name: value for name, value in os.environ.items() if name not in _OVERRIDING}
    variables |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_TERMINAL_PROMPT": "0"}
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                ["git", "-C", folder, *settings, *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=variables,
                start_new_session=True,  # launchers signal a whole process group
            )
            status = process.wait(_SECONDS)
        except FileNotFoundError:
            raise GitError("git is not installed") from None
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise GitError(f"git {command[0]} took more than {_SECONDS} s") from None
        if status and not may_fail:
            errors.seek(0)
            reason = errors.readline(500).decode(errors="replace").strip().removeprefix("fatal: ")
            raise GitError(reason or f"git {command[0]} exited with status {status}")
        output.seek(0)
        yield output


def in_words(facts: dict[str, Any]) -> str:
    if not facts.get("root"):
        return f"not known ({facts.get('problem')})"
    text = str(facts.get("commit") or "no commit")[:12]
    text += f" on {facts['branch']}" if facts.get("branch") else ""
    if "problem" in facts:
        return f"{text}; uncommitted changes are not known ({facts['problem']})"
    return text + ", with uncommitted changes" * bool(facts.get("changed"))
