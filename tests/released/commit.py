"""Run another commit's code, for the two scripts here."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
# An installed hvdtrain must not stand in for the one that is meant.
_CHECKED = (
    "import sys, hvdtrain; assert hvdtrain.__file__.startswith(sys.argv[1]), hvdtrain.__file__; "
    "from hvdtrain.cli import main; sys.exit(main(sys.argv[2:]))"
)


def unpack(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit], cwd=TESTS.parent)
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def environment(code, cache):
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(code), str(TESTS)]),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HVDTRAIN_CACHE": str(cache),
        "CUDA_VISIBLE_DEVICES": "",
    }


def command(code, arguments, ranks=None):
    launcher = ["horovodrun", "-np", str(ranks)] if ranks else []
    return [*launcher, sys.executable, "-c", _CHECKED, f"{code}/hvdtrain/", *arguments]
