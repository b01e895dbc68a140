"""Fetch the wheels that another host lacks.

pip cannot do this alone: it knows only this host's packages, and reads each requirement's
conditions for this Python, whichever one it is asked to download for.
"""

import email
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from hvdtrain.errors import JobError, UsageError
from hvdtrain.install.bundle.installed import Installed
from hvdtrain.install.programs import installed_version, pip

# The oldest C library that torch's and Open MPI's wheels run on is 2.28.
_GLIBC_MINOR = 28
# Hydra's parser is pure Python, but has no wheel.
_SOURCE_ONLY = {"antlr4-python3-runtime"}


@dataclass(frozen=True)
class Host:
    """`python` is as in 3.12, and `machine` as `uname -m` prints it."""

    python: str
    machine: str
    installed: Installed

    def needs(self, requirement: Requirement, extras: Iterable[str]) -> bool:
        facts = {"python_version": self.python, "python_full_version": f"{self.python}.0"}
        facts |= {"platform_machine": self.machine, "sys_platform": "linux"}
        marker = requirement.marker
        return not marker or any(marker.evaluate({**facts, "extra": e}) for e in ("", *extras))

    def has(self, name: str, wanted: SpecifierSet) -> bool:
        if name not in self.installed:
            return False
        version = self.installed[name]
        # NVIDIA's images have versions such as 2.6.0a0, which count as the release.
        return version is None or wanted.contains(version.base_version)


@dataclass
class Choice:
    """The `wheels` to carry, and what the host is `expected` to have, both by name."""

    wheels: dict[str, Path] = field(default_factory=dict)
    expected: dict[str, SpecifierSet] = field(default_factory=dict)


Fetch = Callable[[str, SpecifierSet], Path]


def choose(requirements: Iterable[Requirement], host: Host, fetch: Fetch) -> Choice:
    """Walk the requirements. A package that the host has is taken to have its own already."""
    choice, queue = Choice(), list(requirements)
    ranges: dict[str, SpecifierSet] = {}
    walked = set()
    while queue:
        requirement = queue.pop(0)
        name: str = canonicalize_name(requirement.name)
        wanted = ranges[name] = ranges.get(name, SpecifierSet()) & requirement.specifier
        if host.has(name, wanted):
            # install.sh has pip check these, and pip takes 2.6.0a0 to be older than 2.6.
            prerelease = getattr(host.installed[name], "is_prerelease", False)
            choice.expected[name] = SpecifierSet() if prerelease else wanted
            continue
        if name == "torch":
            raise UsageError(
                f"The host has torch {host.installed[name]}, but needs torch{wanted}. A bundle "
                "never brings torch: upgrade it there first."
            )
        choice.expected.pop(name, None)
        wheel = choice.wheels.get(name)
        if not (wheel and wanted.contains(parse_wheel_filename(wheel.name)[1], prereleases=True)):
            if wheel:
                wheel.unlink()
            wheel = choice.wheels[name] = fetch(name, wanted)
        if (key := (wheel, frozenset(requirement.extras))) not in walked:
            walked.add(key)
            queue += [each for each in _requires(wheel) if host.needs(each, requirement.extras)]
    return choice


def _requires(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        names = (name for name in archive.namelist() if name.count("/") == 1)
        file = next(name for name in names if name.endswith(".dist-info/METADATA"))
        lines = email.message_from_bytes(archive.read(file)).get_all("Requires-Dist", [])
    return list(map(Requirement, lines))


def download(name: str, wanted: SpecifierSet, host: Host, folder: Path) -> Path:
    """Prefer the version that this environment has, which is known to work with hvdtrain."""
    here = (installed_version(name) or "").partition("+")[0]
    attempts = [f"=={here}"] if here and wanted.contains(here) else []
    for versions in (*attempts, str(wanted)):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            try:
                pip(*_pip_arguments(name, host, scratch), "--no-deps", name + versions, remedy="")
            except JobError as error:
                failure = str(error).partition("\n")[2].rstrip().splitlines()[-3:]
                continue
            (wheel,) = Path(scratch).glob("*.whl")
            return wheel.replace(folder / wheel.name)
    raise UsageError(
        "\n".join(
            [
                f"No wheel of {name}{wanted} was found for Python {host.python} on {host.machine}:",
                *failure,
                "Check that pip can reach its index, and --python and --machine.",
            ]
        )
    )


def _pip_arguments(name: str, host: Host, folder: str) -> list[str]:
    if name in _SOURCE_ONLY:
        return ["wheel", "--use-pep517", f"--wheel-dir={folder}"]
    # pip matches each tag exactly.
    tags = [*(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1)), "manylinux2014"]
    platforms = [f"--platform={tag}_{host.machine}" for tag in tags]
    python = [f"--python-version={host.python}", "--implementation=cp"]
    return ["download", "--only-binary=:all:", f"--dest={folder}", *python, *platforms]
