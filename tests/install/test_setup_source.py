"""Horovod's source is the pinned one, and the patches either fit it or stop the build."""

import ast
import re
import shutil

import pytest

from hvdtrain.errors import JobError
from hvdtrain.install import patching
from hvdtrain.install.cache import cache_folder
from hvdtrain.install.compiling import first_error
from hvdtrain.install.source import SOURCE_NAME, fetch_source, unpack_source

PATCH = """Use a newer standard.

--- a/CMakeLists.txt
+++ b/CMakeLists.txt
@@ -1,3 +1,3 @@
 before 14
-set(STANDARD 14)
+set(STANDARD 17)
 after
"""
TEXT = "before 14\nset(STANDARD 14)\nafter\n"


@pytest.fixture
def patch(tmp_path, monkeypatch):
    monkeypatch.setattr(patching, "PATCHES", tmp_path)
    (tmp_path / "build").mkdir()
    (file := tmp_path / "build/standard.patch").write_text(PATCH)
    return file


def test_a_patch_changes_its_lines_and_nothing_else(tmp_path, patch):
    (tmp_path / "CMakeLists.txt").write_text(TEXT)
    patching.apply_patches(tmp_path)
    assert (tmp_path / "CMakeLists.txt").read_text() == "before 14\nset(STANDARD 17)\nafter\n"


@pytest.mark.parametrize("text", [None, TEXT[:10], TEXT.replace("D 14", "D 11"), f"more\n{TEXT}"])
def test_source_that_differs_is_refused_with_the_patchs_name(tmp_path, patch, text):
    if text:
        (tmp_path / "CMakeLists.txt").write_text(text)
    with pytest.raises(JobError, match=r"build/standard\.patch does not apply"):
        patching.apply_patches(tmp_path)


@pytest.mark.parametrize("text", ["", "Words alone.\n", PATCH.removesuffix(" after\n")])
def test_a_patch_that_is_cut_short_is_refused(tmp_path, patch, text):
    (tmp_path / "CMakeLists.txt").write_text(TEXT)
    patch.write_text(text)
    with pytest.raises(JobError, match="does not apply"):
        patching.apply_patches(tmp_path)


def test_every_patch_says_why_and_no_two_folders_change_one_file():
    folders = {}
    for patch in patching.patch_files():
        diff = patching.diff_of(patch)
        assert patch.read_text().removesuffix(diff).strip(), patch
        for file in re.findall(r"(?m)^--- a/(.*)", diff):
            assert folders.setdefault(file, patch.parent) == patch.parent, file


def test_the_patches_fit_the_pinned_source_whose_python_never_names_hvdtrain(tmp_path):
    if not (cache_folder() / f"{SOURCE_NAME}.tar.gz").exists():
        pytest.skip("`hvdtrain setup` has not downloaded the source on this host")
    source = unpack_source(fetch_source(cache_folder()), tmp_path)
    patching.apply_patches(source)
    for file in source.glob("horovod/runner/**/*.py"):
        ast.parse(file.read_bytes())
    assert not [file for file in source.rglob("*.py") if b"hvdtrain" in file.read_bytes()]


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
