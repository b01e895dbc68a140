"""The wheel holds all that a checkout does, and the pins agree with the ranges."""

import configparser
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import hvdtrain

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive of a copy, where no earlier build can fill a gap."""
    copy = tmp_path_factory.mktemp("wheel") / "source"
    for folder in ("hvdtrain", "conf"):
        shutil.copytree(ROOT / folder, copy / folder)
    for file in ("setup.cfg", "pyproject.toml"):
        shutil.copy(ROOT / file, copy)
    script = "from setuptools.build_meta import build_sdist; build_sdist('..')"
    subprocess.run([sys.executable, "-c", script], cwd=copy, check=True, timeout=120)
    (archive,) = copy.parent.glob("*.tar.gz")
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    command = [sys.executable, "-m", "pip", "wheel", *flags, archive]
    subprocess.run(command, cwd=copy.parent, check=True, timeout=120)
    with zipfile.ZipFile(next(copy.parent.glob("*.whl"))) as opened:
        yield opened


def files(pattern: str) -> set[str]:
    return {str(file.relative_to(ROOT)) for file in ROOT.glob(pattern)}


def test_the_wheel_holds_every_module(wheel):
    missing = (files("hvdtrain/**/*.py") | {"hvdtrain/py.typed"}) - set(wheel.namelist())
    assert not missing, "add their packages to `packages` in setup.cfg"


def test_the_wheel_holds_every_patch(wheel):
    shipped = {name for name in wheel.namelist() if name.endswith(".patch")}
    assert shipped and shipped == files("hvdtrain/install/patches/*/*")


def test_the_wheel_holds_every_config(wheel):
    shipped = {name for name in wheel.namelist() if name.startswith("hvdtrain/conf/")}
    assert "hvdtrain/conf/config.yaml" in shipped
    assert shipped == {f"hvdtrain/{name}" for name in files("conf/**/*.yaml")}


def test_the_wheel_has_the_packages_version_and_the_commands(wheel):
    entry_points = wheel.read(f"hvdtrain-{hvdtrain.__version__}.dist-info/entry_points.txt")
    assert b"hvdtrain = hvdtrain.cli:main" in entry_points
    assert b"horovodrun-check = hvdtrain.launch.horovodrun_check:main" in entry_points


def requirements(text: str) -> list[Requirement]:
    return [Requirement(line) for line in text.splitlines() if line and line[0] != "#"]


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
def test_every_dependency_has_one_pin_within_its_range(python):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    wanted = "".join(
        [setup["options"]["install_requires"], *setup["options.extras_require"].values()]
    )
    pins = [
        (canonicalize_name(pin.name), next(iter(pin.specifier)).version)
        for pin in requirements((ROOT / "constraints.txt").read_text())
        if pin.marker is None or pin.marker.evaluate({"python_version": python})
    ]
    for requirement in requirements(wanted):
        if requirement.name != "pip":
            versions = [pin for name, pin in pins if name == canonicalize_name(requirement.name)]
            assert len(versions) == 1 and versions[0] in requirement.specifier, requirement
