"""Horovod's source is the pinned one, and the edits either fit it or stop the build."""

import ast
import shutil

import pytest

from hvdtrain.errors import JobError
from hvdtrain.install.cache import cache_folder
from hvdtrain.install.compiling import first_error
from hvdtrain.install.edits import LAUNCHER_EDITS, Edit, apply_edits
from hvdtrain.install.source import SOURCE_NAME, fetch_source, unpack_source

EDIT = Edit("a newer standard", "CMakeLists.txt", "STANDARD 14", "STANDARD 17")


def test_an_edit_changes_its_text_and_nothing_else(tmp_path):
    (tmp_path / EDIT.path).write_text("before 14\nset(STANDARD 14)\nafter\n")
    apply_edits(tmp_path, [EDIT])
    assert (tmp_path / EDIT.path).read_text() == "before 14\nset(STANDARD 17)\nafter\n"


@pytest.mark.parametrize("text", [None, "STANDARD 11", "STANDARD 14 STANDARD 14"])
def test_source_that_differs_is_refused_by_file_and_purpose(tmp_path, text):
    if text:
        (tmp_path / EDIT.path).write_text(text)
    with pytest.raises(JobError, match=r"CMakeLists\.txt \(a newer standard\)"):
        apply_edits(tmp_path, [EDIT])


def test_every_edit_fits_the_pinned_source(tmp_path):
    if not (cache_folder() / f"{SOURCE_NAME}.tar.gz").exists():
        pytest.skip("`hvdtrain setup` has not downloaded the source on this host")
    source = unpack_source(fetch_source(cache_folder()), tmp_path)
    apply_edits(source)
    for edit in LAUNCHER_EDITS:
        ast.parse((source / edit.path).read_text())


def test_an_archive_with_another_hash_is_refused(tmp_path):
    (tmp_path / f"{SOURCE_NAME}.tar.gz").write_bytes(b"cut short")
    with pytest.raises(JobError, match=r"(?s)has SHA-256 .*Delete it"):
        fetch_source(tmp_path)


def test_pip_does_not_run_a_download_with_another_hash(tmp_path, monkeypatch):
    source, offered = tmp_path / SOURCE_NAME, tmp_path / "offered"
    source.mkdir()
    (source / "setup.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    shutil.make_archive(str(offered / SOURCE_NAME), "gztar", tmp_path, SOURCE_NAME)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(offered))
    with pytest.raises(JobError, match="DO NOT MATCH THE HASHES"):
        fetch_source(tmp_path / "cache")
    assert not (tmp_path / "ran").exists()
    assert not list((tmp_path / "cache").iterdir())


def test_a_failed_build_is_reported_by_its_first_error():
    log = ["[ 3%] Building a.o", "a.h:7:1: error: no uint8_t", *["noise"] * 50, "error: pip failed"]
    shown = first_error("\n".join(log))
    assert "no uint8_t" in shown and "pip failed" not in shown
