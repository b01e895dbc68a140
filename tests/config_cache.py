"""Hydra takes a tenth of a second to read the config files, which most tests leave as they are."""

import copy
from pathlib import Path

from hvdtrain.config import compose, sources

CHECKOUT = Path(__file__).resolve().parents[1]
_trees = {}


def install(set_attribute=setattr):
    set_attribute(compose, "read_files", _read_files)


def _read_files(where, choices, problems):
    folders = where.folders()
    if not all(folder.is_relative_to(CHECKOUT) for folder in folders):
        return sources.read_files(where, choices, problems)
    key = (*folders, where.name, *choices)
    if key not in _trees:
        _trees[key] = sources.read_files(where, choices, problems)
    return copy.deepcopy(_trees[key])
