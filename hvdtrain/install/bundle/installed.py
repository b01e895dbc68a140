"""Read the list of a host's packages, as pip, uv or conda print it."""

import json
import re

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from hvdtrain.errors import UsageError

# Versions by name. None is a version that the list does not give.
Installed = dict[str, Version | None]

HOW = "Make it on that host with: python -m pip list --format=freeze > packages.txt"
# A name; then its version after ==, = or spaces, or its place after @; then any other columns.
_ROW = re.compile(
    r"([A-Za-z0-9_][\w.-]*)(?:\s*@\s.*|(?:\s*={1,3}\s*|\s+)(\d[^\s=;]*)(?:[\s=;].*)?)?"
)
_NOT_A_PACKAGE = re.compile(r"#|-|Package\s+Version|\[notice\]|WARNING:|Using Python ")


def read_installed(text: str, where: str) -> Installed:
    rows = (
        _json_rows(text, where) if text.lstrip().startswith(("[{", "[\n")) else _rows(text, where)
    )
    installed: Installed = {canonicalize_name(name): _version(version) for name, version in rows}
    if "pytorch" in installed:  # conda's name
        installed.setdefault("torch", installed["pytorch"])
    if "torch" not in installed:
        raise UsageError(f"{where} does not list torch, which the host must have already. {HOW}")
    return installed


def _rows(text: str, where: str) -> list[tuple[str, str | None]]:
    rows = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if row := _ROW.fullmatch(line):
            rows.append((row[1], row[2]))
        elif line and not _NOT_A_PACKAGE.match(line):
            raise UsageError(
                f"{where}, line {number}, is not a package and its version: {line[:60]!r}. {HOW}"
            )
    return rows


def _json_rows(text: str, where: str) -> list[tuple[str, str | None]]:
    try:
        return [(str(row["name"]), str(row["version"])) for row in json.loads(text)]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{where} is not pip's list in JSON ({error}). {HOW}") from error


def _version(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None
