"""Follow a page of the manual: save its files, run its commands, and compare their output.

A fenced block whose first line is a comment with a file's name is that file. In a `console` block,
a line that starts with `$` is a command, and the lines below it are part of what it prints.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from harness import TESTS, Job

ROOT = TESTS.parent
# What differs from one machine or run to the next, and what may stand in its place.
_VARYING = {
    r"workstation": r"\S+",
    r"/home/me/tutorial": r"\S+",
    r"\d+ threads?": r"\d+ threads?",
    r"(?<![\w.])\d+(?:\.\d+(?:e-\d+)?|e-\d+)(?![\w.])": r"[\d.e+-]+",
    r"(?<=top5 )1": r"[\d.]+",
    # A lost rank's phase is named only if its last heartbeat was of the last step or two.
    r"\. The host is down": r"(?:, in [^.]+)?\. The host is down",
}


@dataclass
class File:
    name: str
    text: str

    def save(self, folder):
        (folder / self.name).parent.mkdir(parents=True, exist_ok=True)
        (folder / self.name).write_text(self.text)


@dataclass
class Command:
    line: str
    shown: list[str]

    def check(self, result, any_numbers=False):
        assert result.status == 0, f"$ {self.line}\n{result.output}"
        printed = iter(result.stdout.splitlines())
        for line in self.shown:
            found = any(re.match(_pattern(line, any_numbers), each) for each in printed)
            assert found, f"$ {self.line}\ndoes not print, in its turn:\n{line}\n\n{result.output}"


def _pattern(line, any_numbers):
    """A shown line may be cut short."""
    varying = _VARYING | ({r"\d[\d,]*": r"[\d,]+"} if any_numbers else {})
    pattern, done = "", 0
    for match in re.finditer("|".join(f"({each})" for each in varying), line):
        pattern += re.escape(line[done : match.start()])
        pattern += list(varying.values())[match.lastindex - 1]
        done = match.end()
    return pattern + re.escape(line[done:].removesuffix(" ..."))


def steps(page, start="", end=None):
    """Return the files and commands of a page, or of its part between two headings."""
    text = (ROOT / page).read_text(encoding="utf-8")
    text, found = text[text.index(start) : text.index(end) if end else None], []
    for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text):
        if kind == "console":
            for entry in re.split(r"(?m)^\$ ", block)[1:]:
                line, *shown = entry.splitlines()
                found.append(Command(line, [each for each in shown if each != "..."]))
        elif named := re.match(r"# (\S+\.\w+)\n", block):
            found.append(File(named[1], block[named.end() :]))
    return found


class Reader:
    """Types each command into a shell that remembers `cd` and an activated environment."""

    def __init__(self, folder, env=None, cluster=None):
        self.folder, self._env, self._cluster = Path(folder), env, cluster
        self._activation = ""

    def follow(self, steps):
        for step in steps:
            if isinstance(step, File):
                step.save(self._cluster.path("head", self.folder) if self._cluster else self.folder)
                continue
            with self.start(step) as job:
                step.check(job.wait(280))
            if step.line.startswith("cd "):
                self.folder /= step.line.split()[1]
            elif step.line.startswith(". "):
                self._activation = step.line

    def start(self, command):
        words = ["bash", "-ec", f"exec 2>&1\n{self._activation}\n{command.line}"]
        if self._cluster:
            return Job(self._cluster.command(words, cwd=self.folder), env=self._env)
        return Job(words, cwd=self.folder, env=self._env)


_HOSTS = "## 7. Train on three hosts"
TUTORIAL_ON_ONE_HOST = steps("docs/tutorial.md", end=_HOSTS)


def follow_tutorial_on_three_hosts(cluster, env=None):
    """Every host has a disk of its own, and the first is lost while the job runs."""
    reader = Reader(cluster.private, env, cluster)
    reader.follow(step for step in TUTORIAL_ON_ONE_HOST if isinstance(step, File))
    *before, launch, status, copy, export = steps("docs/tutorial.md", start=_HOSTS)
    reader.follow(before)
    with reader.start(launch) as job:
        job.until("step 110  val")
        cluster.cut("server2")
        launch.check(job.wait(400), any_numbers=True)
    reader.follow([status, copy, export])
