"""Uploads that are killed at any point, and jobs that overlap, on a mirror and on a copy."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_retention import Crash, crashing_at

from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint.backup.mirror import Mirror
from hvdtrain.checkpoint.backup.place import FolderPlace, PlaceError
from hvdtrain.checkpoint.backup.storage import Storage
from hvdtrain.checkpoint.backup.uploader import Uploader
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.lineage import Identity, current, recency
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.checkpoint.store import Store
from hvdtrain.config.schema import CheckpointConfig
from hvdtrain.config.urls import url_problem, without_secrets

RULES = CheckpointConfig(keep_last=1, keep_best=1)


class Trainer:
    """A job's rank 0, with no threads."""

    def __init__(self, folder, url, job, rules=RULES):
        self.folder, self.store = RunFolder(folder), Store(folder, "run")
        self.identity, self.url, self.rules = Identity("run", job, f"t{job}"), url, rules
        folder.mkdir()
        self.folder.mark_as_run(self.identity)
        self.folder.write("summary.json", {"status": "running"})
        self.restart()

    def restart(self):
        place = Mirror(self.url)
        self.uploader = Uploader("", place, self.folder, self.identity, self.rules, lambda _: None)

    def save(self, step, score=None, due=False):
        snapshot = Snapshot.of({"weight": torch.tensor([step, self.identity.job])}, {"due": due})
        facts = {"job": self.identity.job, "score": score, "evaluation_due": due}
        self.store.add(step, snapshot, facts)
        self.store.prune(self.rules)
        self.uploader.wake(step)

    def upload(self):
        while self.uploader._round():
            pass


@contextlib.contextmanager
def before_each_change(action):
    def guarded(real):
        return lambda *arguments: action() or real(*arguments)

    def one_by_one(self, names, real=Storage.delete):
        for name in names:
            action()
            real(self, [name])

    changes = {name: guarded(getattr(Storage, name)) for name in ("write", "upload")}
    with mock.patch.multiple(Storage, delete=one_by_one, **changes):
        yield


def restored(url):
    """Return the step and the job of every checkpoint in a mirror, read and checked."""
    mirror, found = Mirror(url), []
    for manifest in sorted(mirror.look().manifests, key=recency):
        with tempfile.TemporaryDirectory() as folder:
            snapshot = layout.read_files(manifest, mirror.fetch(manifest, Path(folder)))
            found.append(tuple(snapshot.weights["weight"].tolist()))
    return found


@pytest.mark.slow
def test_a_kill_at_every_point_of_an_upload_leaves_a_mirror_that_restores(tmp_path):
    for point in range(999):
        trainer = Trainer(tmp_path / f"run{point}", url := f"{tmp_path}/mirror{point}", 1)
        trainer.save(1, score=5)
        trainer.upload()
        left = [point]

        def kill(left=left):
            left[0] -= 1
            if left[0] < 0:
                raise Crash

        newest = 1
        with contextlib.suppress(Crash), before_each_change(kill):
            for step, score, due in ((2, None, True), (2, 1, False), (3, 9, False)):
                trainer.save(step, score, due)
                trainer.upload()
                newest = step
        assert restored(url)[-1][0] >= newest and Mirror(url).summary()
        trainer.restart()
        trainer.upload()
        assert [step for step, _ in restored(url)] == trainer.store.steps()
        assert len(Storage(url).find("checkpoints")) == 4 * len(trainer.store.steps())
        if left[0] >= 0:
            break
    assert 15 < point < 998


@pytest.mark.slow
def test_a_successor_may_arrive_at_every_point_of_an_old_jobs_upload(tmp_path):
    for point in range(999):
        old = Trainer(tmp_path / f"old{point}", url := f"{tmp_path}/mirror{point}", 1)
        new, left, theirs = Trainer(tmp_path / f"new{point}", url, 2), [point], {}
        old.save(1)
        old.upload()

        def take_over(left=left, new=new, theirs=theirs, url=url):
            left[0] -= 1
            if left[0] == -1:
                new.save(2)
                new.upload()
                theirs.update({f: f.read_bytes() for f in Path(url).glob("*/*job-2*/*")})

        with contextlib.suppress(PlaceError, OSError), before_each_change(take_over):
            for step in (2, 3):
                old.save(step)
                old.upload()
        if left[0] >= 0:
            break
        assert theirs and theirs == {file: file.read_bytes() for file in theirs}
        assert restored(url)[-1] == (2, 2)
    assert 15 < point < 998


@pytest.mark.slow
def test_a_slow_mirror_skips_to_the_newest_and_still_gets_those_kept_for_good(tmp_path):
    rules = CheckpointConfig(keep_last=2, keep_every=7)
    trainer, sent = Trainer(tmp_path / "run", url := f"{tmp_path}/mirror", 1, rules), []
    for step in range(1, 31):
        trainer.save(step, score=0 if step == 2 else None)
        if step % 3 == 0:  # an upload takes as long as three saves
            before = set(restored(url))
            trainer.uploader._round()
            sent += [new for new, _ in set(restored(url)) - before]
    assert sent == [3, 2, 9, 7, 15, 14, 21, 24, 27, 28]


def test_a_large_file_of_images_follows_the_checkpoint_and_is_not_sent_for_each(tmp_path):
    trainer, sent = Trainer(tmp_path / "run", f"{tmp_path}/mirror", 1), []
    place, media = trainer.uploader._place, tmp_path / "run/media.jsonl"
    place.add_records = lambda files: sent.extend(trainer.uploader.steps * (media.name in files))
    for step, megabytes in enumerate([20, 22, 24, 26, 27], 1):
        media.write_bytes(bytes(megabytes << 20))
        trainer.save(step)
        trainer.upload()
    assert sent == [1, 4]
    trainer.uploader.flush(newest_only=False)
    trainer.upload()
    assert sent == [1, 4, 5]


@settings(max_examples=30)
@given(st.integers(0, 30))
def test_a_crash_while_a_checkpoint_is_replaced_leaves_the_old_one_or_the_new(point):
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder), "run")
        with crashing_at(999):
            store.add(1, Snapshot.of({"w": torch.ones(1)}, {"version": 1}), {})
        with crashing_at(point):
            store.amend(1, Snapshot.of({}, {"version": 2}).structure, {})
        store.settle_swaps()
        weights, state = layout.read(store.path(1)).unpack()
        assert weights["w"] == 1 and state["version"] in ((1, 2) if point < 25 else (2,))


manifests = st.fixed_dictionaries({"job": st.integers(0, 4), "step": st.integers(1, 9)})


@given(st.lists(manifests), st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9))))
def test_a_fork_abandons_only_what_earlier_jobs_saved_after_it(found, forks):
    kept = current(found, forks)
    for manifest in found:
        left = any(job > manifest["job"] and step < manifest["step"] for job, step in forks)
        chosen = kept.get(manifest["step"])
        assert chosen != manifest if left else chosen["job"] >= manifest["job"]


def test_a_copy_refuses_files_that_do_not_match_their_manifest(tmp_path):
    trainer = Trainer(tmp_path / "run", f"{tmp_path}/mirror", 1)
    trainer.save(1)
    place = FolderPlace(RunFolder(tmp_path / "copy"))
    place.begin(trainer.identity)
    files = {name: trainer.store.path(1) / name for name in layout.FILES}
    files[layout.STATE].write_text("[]")
    with pytest.raises(Exception, match="does not match its checksum"):
        place.add(trainer.store.own()[1], files)
    assert not place.look().manifests
    place.release()


@pytest.mark.parametrize(
    "url", ["s3://bucket/run@2", "sftp://me@host:2222/runs/a", "/a:b@c", "abfs://box@account/run"]
)
def test_a_url_without_a_secret_is_taken(url):
    assert url_problem("key", url) is None


def test_a_librarys_error_loses_its_secrets(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token-one")
    text = "token-one at https://me:two@host/a and https://host/b?X-Amz-Signature=three failed"
    assert without_secrets(text) == "*** at https://***@host/a and https://host/b failed"
