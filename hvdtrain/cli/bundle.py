"""`hvdtrain bundle DIR`: write what a host with no package index needs."""

import os
import platform
import re
import shlex
import sys
from pathlib import Path

from hvdtrain.cli.arguments import Parser
from hvdtrain.data.formats.text_files import read_text
from hvdtrain.errors import UsageError
from hvdtrain.install.bundle.installed import Installed, read_installed
from hvdtrain.install.bundle.wheels import Host
from hvdtrain.install.bundle.writing import known_extras, write_bundle
from hvdtrain.text import byte_size, plural, suggestion

_LARGEST_LIST = 10**7


def main(argv: list[str]) -> int:
    parser = Parser(
        "bundle",
        "Write hvdtrain, Horovod's source and the wheels that another host lacks to a folder.\n"
        "Copy that there and run its install.sh, which builds against the host's own torch.",
    )
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--installed",
        metavar="FILE",
        help="that host's `pip list --format=freeze` (default: it has torch and nothing else)",
    )
    parser.add_argument(
        "--python",
        metavar="X.Y",
        default="{}.{}".format(*sys.version_info),
        help="that host's Python (default: %(default)s)",
    )
    parser.add_argument(
        "--machine",
        choices=("x86_64", "aarch64"),
        default=platform.machine(),
        help="that host's processor (default: %(default)s)",
    )
    parser.add_argument(
        "--extras",
        default="",
        metavar="NAME,...",
        help="optional dependencies to include, such as speech,translation,transformers",
    )
    args = parser.read(argv)
    python = re.fullmatch(r"(3\.[1-9]\d)(\.\d+)?", args.python)
    if not python:
        raise UsageError(f"--python is {args.python}, but must be 3.10 or later, as in 3.12.")
    extras, known = [name.strip() for name in args.extras.split(",") if name], known_extras()
    if unknown := [name for name in extras if name not in known]:
        hint = suggestion(unknown[0], known)
        raise UsageError(f"There is no extra {unknown[0]}.{hint} They are {', '.join(known)}.")
    host = Host(python[1], args.machine, _installed(args.installed))
    folder = Path(args.folder).expanduser()
    print(f"Fetching the wheels for Python {host.python} on {host.machine}", flush=True)
    choice = write_bundle(folder, host, extras)
    for name in sorted(choice.wheels.keys() & host.installed.keys() - {"openmpi"}):
        print(
            f"The host's {name} {host.installed[name]} is not a version that hvdtrain accepts, "
            "so the bundle has its own."
        )
    size = byte_size(sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()))
    wheels, script = plural(len(choice.wheels) + 1, "wheel"), f"{folder.resolve().name}/install.sh"
    print(f"Wrote {folder}: {size}, with Horovod's source and {wheels}.")
    print(f"Copy it to the host, and run there: sh {shlex.quote(script)}")
    return 0


def _installed(file: str | None) -> Installed:
    if file is None:
        return {"torch": None}
    try:
        if os.path.getsize(os.path.expanduser(file)) > _LARGEST_LIST:
            raise UsageError(f"{file} is over {byte_size(_LARGEST_LIST)}. Name a list of packages.")
        return read_installed(read_text(file), file)
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}. Check --installed.") from error
