"""checkpoint.mirror, on a second file system and on a real S3 server."""

import contextlib
import json
import os
import shutil
import time

import psutil
import pytest
import s3
import torch
from harness import TESTS, Job, Run, command, events, hvdtrain, toy, train
from safetensors.torch import load_file

from hvdtrain.checkpoint.backup.mirror import Mirror
from hvdtrain.checkpoint.backup.mirror_process import MirrorProcess
from hvdtrain.checkpoint.backup.storage import Storage
from hvdtrain.checkpoint.lineage import Identity, current
from hvdtrain.checkpoint.manifest import opened
from hvdtrain.checkpoint.store import Store

BASE = toy("pictures", "batch.size=8", "batch.per_step=3", "train.exact=true", "cluster.threads=1")
BASE += ["train.max_steps=24", "checkpoint.every_steps=2", "log.every_steps=1"]
BASE += ["optim.reference_batch=8", "checkpoint.keep_every=10", "eval.mode=max"]
ENDLESS = [*BASE, "train.max_steps=999999", "checkpoint.keep_every=null"]
ENDLESS += ["hooks.pause={_target_:mishaps.Pause,seconds:0.05}"]

pytestmark = pytest.mark.slow


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.launches)])
def url(request, tmp_path, cache):
    return request.getfixturevalue("bucket") if request.param == "s3" else f"{tmp_path}/mirror"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *BASE)


def mirrored(url):
    return f"checkpoint.mirror={url}"


def held(url):
    holdings = Mirror(url).look()
    return current(holdings.manifests, holdings.identity.forks)


def test_the_mirror_keeps_what_the_folder_keeps_and_restores_an_empty_one(unbroken, tmp_path, url):
    first = train(tmp_path / "a", *BASE, mirrored(url), "train.stop_after=17")
    assert held(url) == Store(first.path).manifests()
    warnings = first.result.stderr.count("Warning")
    assert warnings == first.result.stderr.count("own disk") == ("://" not in url)
    assert len(Storage(url).find("checkpoints")) == 4 * len(first.checkpoints)
    assert f"step 17 in {url}" in hvdtrain("status", first.path).stdout
    shutil.rmtree(first.path)
    # A job that is kept alive would not have the server's address.
    options = {"launcher": "mpi"} if "://" in url else {}
    second = train(tmp_path / "b", *BASE, mirrored(url), ranks=2, **options)
    assert "Restoring step 17" in second.result.stdout and second.sha == unbroken.sha
    assert (
        [line["step"] for line in second.steps] == events(second, "train/loss") == [*range(1, 25)]
    )
    assert sorted(held(url)) == Store(unbroken.path).steps()
    assert (
        Store(second.path).best() == second.summary["best"]["step"] == Store(unbroken.path).best()
    )
    assert len({name.split("/")[1] for name in Storage(url).find("jobs")}) == 1


def test_the_commands_take_the_url(unbroken, tmp_path, url):
    shutil.rmtree(train(tmp_path / "run", *BASE, mirrored(url)).path)
    status = json.loads(hvdtrain("status", url, "--json").stdout)
    assert (status["status"], status["checkpoint"]) == ("finished", 24)
    assert status["weights_sha256"] == unbroken.sha
    for flags in ([], ["--checkpoint=best"], ["--checkpoint=10"], ["--average=2"]):
        theirs, ours = (hvdtrain("eval", run, *flags) for run in (url, unbroken.path))
        assert theirs.status == 0 and theirs.stdout == ours.stdout, theirs.output
    assert hvdtrain("export", url, tmp_path / "export").status == 0
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), unbroken.weights)
    tuned = [
        train(tmp_path / str(number), *BASE, "train.max_steps=2", f"train.init_from={source}")
        for number, source in enumerate((url, unbroken.path))
    ]
    assert tuned[0].sha == tuned[1].sha
    hvdtrain("eval", url, "--checkpoint=3").refused("has no checkpoint '3'")
    hvdtrain("stop", url).refused("through its mirror")
    hvdtrain("status", f"{url}-typo").refused(f"{url}-typo")
    assert not list((tmp_path / "cache").glob("tmp*"))


@pytest.mark.usefixtures("standin_gpus")
def test_a_gpu_run_is_restored_on_other_ranks(tmp_path):
    settings = [*BASE, "train.ema_decay=0.9", mirrored(tmp_path / "mirror")]
    train(tmp_path / "a", *settings, "train.stop_after=9", ranks=2)
    assert train(tmp_path / "b", *settings).sha == train(tmp_path / "c", *settings[:-1]).sha


def test_a_stale_folder_catches_up_and_a_damaged_checkpoint_is_replaced(unbroken, tmp_path):
    mirror = mirrored(url := f"{tmp_path}/mirror")
    train(tmp_path / "a", *BASE, mirror, "train.stop_after=5")
    train(tmp_path / "b", *BASE, mirror, "train.stop_after=13")
    run = train(tmp_path / "a", *BASE, mirror, "train.stop_after=15")
    assert "resumes after step 13" in run.result.stdout
    (run.checkpoints[-1] / "model.safetensors").write_bytes(b"")
    said = train(run.path, *BASE, mirror, "train.stop_after=17").result.output
    assert "resumes after step 15" in said and "step-00000015.damaged-1" in said
    (file,) = (tmp_path / "mirror").glob("checkpoints/step-00000017*/state.json")
    file.write_text("{}")
    hvdtrain("eval", url).refused("step 17", "is damaged")
    run = train(tmp_path / "c", *BASE, mirror)
    assert "resumes after step 16" in run.result.stdout and "damaged" in run.result.stderr
    assert run.sha == unbroken.sha


def test_damage_is_neither_copied_within_a_mirror_nor_sent_to_one(tmp_path, cache):
    mirror = mirrored(url := f"{tmp_path}/mirror")
    train(tmp_path / "a", *BASE, mirror)
    (file,) = (tmp_path / "mirror").glob("checkpoints/step-00000024*/model.safetensors")
    file.write_bytes(b"")
    run = train(tmp_path / "b", *BASE, mirror)
    assert "resumes after step 22" in run.result.stdout and hvdtrain("eval", url).status == 0
    (run.path / "checkpoints/step-00000022/state.json").write_text("{}")
    said = train(run.path, *BASE, mirrored(other := f"{tmp_path}/other")).result.stderr
    assert "step 22 is damaged on this host" in said and 22 not in held(other)


def test_only_uploads_give_way_to_training(unbroken, tmp_path):
    def priorities():
        threads = psutil.Process(place._process.pid).threads()
        return {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in threads}

    if (own := os.nice(0)) >= 10:
        pytest.skip("the tests have a low priority themselves")
    with contextlib.closing(MirrorProcess(str(tmp_path))) as place:
        place.look()
        place.begin(Identity("run", 1, "token"))
        assert priorities() == {own}
        with opened(Store(unbroken.path).path(24)) as (manifest, files):
            place.add(manifest, files)
        assert priorities() == {10}


def test_a_mirror_that_cannot_be_listed_is_not_taken_for_an_empty_one(tmp_path):
    settings = [*BASE, mirrored(tmp_path / "mirror")]
    train(tmp_path / "a", *settings, "train.stop_after=3")
    (tmp_path / "mirror/checkpoints").rename(tmp_path / "away")
    (tmp_path / "mirror/checkpoints").symlink_to("checkpoints")  # even root cannot list a loop
    hvdtrain(*settings, f"run.dir={tmp_path}/b").refused("cannot be restored", status=1)


def test_half_a_restore_does_not_pass_for_a_run_that_never_saved(bucket, s3_server, tmp_path):
    run = train(tmp_path, *BASE, mirrored(bucket), "train.stop_after=3")
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "summary.json").write_text(json.dumps({**run.summary, "checkpoint": None}))
    s3_server.set_mode("down")
    hvdtrain(*BASE, mirrored(bucket), f"run.dir={tmp_path}").refused("cannot be restored", status=1)


def test_going_back_through_a_mirror_loses_no_metrics(unbroken, tmp_path):
    settings = [*BASE, mirrored(tmp_path / "mirror")]
    train(tmp_path / "a", *settings, "train.stop_after=18")
    metrics = (train(tmp_path / "a", *BASE).path / "metrics.jsonl").read_text()
    shutil.rmtree(tmp_path / "a/checkpoints/step-00000010")
    result = hvdtrain(*settings, "run.resume_from=10", "seed=1", f"run.dir={tmp_path}/a")
    result.refused("seed: 0 -> 1", "another run.dir and checkpoint.mirror")
    assert (tmp_path / "a/metrics.jsonl").read_text() == metrics
    back = train(tmp_path / "b", *settings, "run.resume_from=10", "train.stop_after=11")
    assert "stay on the other hosts or in the mirror" in back.result.stderr
    kept = train(tmp_path / "c", *settings).path / "metrics.before-job-2.jsonl"
    assert json.loads(kept.read_text().splitlines()[-1])["step"] == 18


def test_going_back_holds_in_the_mirror_too(unbroken, tmp_path, url):
    train(tmp_path / "a", *BASE, mirrored(url))
    other = [*BASE, mirrored(url), "optim.lr=0.001", "run.allow_changes=[optim.lr]"]
    train(tmp_path / "b", *other, "run.resume_from=10", "train.stop_after=10")
    assert max(held(url)) == 10 and "step 10" in hvdtrain("eval", url).stderr
    # The first folder is at step 24, of a line that has been abandoned.
    assert "resumes after step 10" in train(tmp_path / "a", *other).result.stdout
    assert Run(tmp_path / "a").sha != unbroken.sha
    steps = [manifest["step"] for manifest in Mirror(url).look().manifests]
    assert steps.count(20) == 2
    train(tmp_path / "a", *other, "run.resume_from=10", "optim.lr=0.002", "train.stop_after=11")
    back = train(tmp_path / "c", *other, "run.resume_from=22")
    assert "resumes after step 22" in back.result.stdout and 11 not in held(url)


@pytest.mark.launches
def test_a_job_that_was_cut_off_cannot_harm_its_successor(unbroken, tmp_path, url):
    (gate := tmp_path / "gate").touch()
    waiting = f"hooks.pause={{_target_:mishaps.Pause,step:7,gate:{gate}}}"
    allowed = [mirrored(url), "run.allow_changes=[hooks]"]
    words = command(*BASE, *allowed, waiting, "checkpoint.keep_last=1", f"run.dir={tmp_path}/a")
    with Job(words) as first:
        first.until(lambda: "at the gate" in first.output and 6 in held(url))
        train(tmp_path / "b", *BASE, *allowed, "train.stop_after=13")
        storage = Storage(url)
        before = {
            name: storage.read(name)
            for top in ("jobs", "checkpoints")
            for name in storage.find(top)
        }
        gate.unlink()
        result = first.wait()
    assert result.status == 0 and "a later job of this run has taken it over" in result.stderr
    assert Run(tmp_path / "a").sha == unbroken.sha
    assert before == {
        n: storage.read(n) for top in ("jobs", "checkpoints") for n in storage.find(top)
    }


def test_a_place_that_cannot_be_the_mirror_is_refused_before_step_1(unbroken, tmp_path):
    train(tmp_path / "other", *BASE, mirrored(tmp_path / "taken"), "train.stop_after=1")
    (tmp_path / "file").touch()
    copy = shutil.copytree(unbroken.path, tmp_path / "copy")
    hvdtrain(*BASE, mirrored(tmp_path / "taken"), f"run.dir={copy}").refused("holds another run")
    for place, phrase in {
        tmp_path / "new/inside": "within the run folder",
        unbroken.path: "it is a run folder",
        tmp_path / "file/below": "Not a directory",
        "nonesuch://a/b": "Protocol not known",
        "gs://a/b": "gcsfs",
        "memory://a": "in memory",
        "s3:/a/b": "is not a URL",
        "nas:/export/run": "is not a URL",
    }.items():
        result = hvdtrain(*BASE, mirrored(place), f"run.dir={tmp_path}/new")
        result.refused(phrase, "checkpoint.mirror")
        assert "step 1/" not in result.stdout
    hvdtrain(*BASE, "run.dir=s3://a/b").refused("run.dir is a URL")


@pytest.mark.parametrize(
    "settings",
    [
        ["checkpoint.mirror='s3://key:SECRET@bucket/run'"],
        ["checkpoint.mirror='s3://key:SEC/RET@bucket/run'"],
        ["checkpoint.mirror='az://box/run?sig=SECRET'"],
        ["checkpoint.mirror=az://box/run?sig=SECRET"],
        ["train.init_from='sftp://me:SECRET@localhost/run'"],
        ["checkpoint.mirror=s3://bucket/run", "cluster.env.AWS_SECRET_ACCESS_KEY=SECRET"],
    ],
)
def test_credentials_in_the_config_are_refused_without_being_shown(tmp_path, settings):
    for name in ([], ["launch", "--dry-run"]):
        result = hvdtrain(*name, *BASE, *settings, f"run.dir={tmp_path}/run")
        result.refused("credentials")
        assert "RET" not in result.output.replace("AWS_SECRET_ACCESS_KEY", "")
    assert not (tmp_path / "run").exists()


def test_a_sweep_gives_each_run_a_mirror_of_its_own(tmp_path):
    train(tmp_path / "runs", "-m", *BASE, "train.max_steps=2,4", mirrored(tmp_path / "mirror"))
    assert [max(held(f"{tmp_path}/mirror/{number}")) for number in (0, 1)] == [2, 4]


def test_wrong_keys_a_missing_bucket_and_an_outage_are_told_apart(bucket, s3_server, tmp_path):
    def attempt(url=bucket, **variables):
        return hvdtrain(*BASE, mirrored(url), f"run.dir={tmp_path}/run", env=variables)

    attempt(AWS_SECRET_ACCESS_KEY="wrong-secret").refused("signature", "checkpoint.mirror")
    attempt(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="").refused("~/.aws/credentials")
    attempt("s3://no-such-bucket/run").refused("bucket does not exist")
    s3_server.set_mode("down")
    attempt().refused("cannot be restored", "may be temporary", status=1)
    hvdtrain("status", bucket).refused("cannot be read", status=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("mode", "phrase"),
    [
        ("down", "cannot be written"),
        ("full", "The storage is full"),
        ("mute", "is falling behind"),
        ("slow", "uploads take longer than the time between saves"),
    ],
)
def test_training_goes_on_whatever_the_mirror_does_and_says_so(
    bucket, s3_server, tmp_path, mode, phrase
):
    heavy = ["model={_target_:mishaps.Heavy,megabytes:8}"] * (mode == "slow")
    words = command(
        *ENDLESS, *heavy, mirrored(bucket), "cluster.hang_timeout=5", f"run.dir={tmp_path}"
    )
    with Job(words, env={"S3FS_LOGGING_LEVEL": "DEBUG"}) as job:
        job.until(lambda: held(bucket))
        s3_server.set_mode(mode)
        began = Store(tmp_path).steps()[-1]
        job.until(phrase)
        job.until(lambda: Store(tmp_path).steps()[-1] > began + 20)
        s3_server.set_mode("")
        resumed = Store(tmp_path).steps()[-1]
        job.until(lambda: max(held(bucket)) >= resumed)
        assert "Paused" in hvdtrain("stop", tmp_path).stdout
        result = job.wait()
    assert result.status == 0 and max(held(bucket)) == Run(tmp_path).summary["step"]
    assert result.stderr.count("Warning: The mirror") <= 2, result.stderr
    hvdtrain("report", tmp_path)
    texts = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    texts += [result.output.encode(), *map(Storage(bucket).read, Storage(bucket).find("jobs"))]
    assert not any(word.encode() in text for text in texts for word in (s3.KEY, s3.SECRET))


def test_a_run_resumes_and_ends_while_the_mirror_is_down_and_catches_up_later(
    unbroken, bucket, s3_server, tmp_path
):
    train(tmp_path, *BASE, mirrored(bucket), "train.stop_after=4")
    s3_server.set_mode("down")
    run = train(tmp_path, *BASE, mirrored(bucket))
    assert run.sha == unbroken.sha and "is not up to date" in run.result.stderr
    s3_server.set_mode("")
    train(tmp_path, *BASE, mirrored(bucket))
    assert held(bucket) == Store(tmp_path).manifests()


def test_a_killed_multipart_upload_leaves_a_mirror_that_restores_and_is_cleared_away(
    bucket, s3_server, tmp_path
):
    settings = [*ENDLESS, "model={_target_:mishaps.Heavy,megabytes:40}", mirrored(bucket)]
    settings += ["checkpoint.every_steps=10", "checkpoint.keep_best=0", "data.val=null"]

    def unfinished():
        uploads = s3_server.client().list_multipart_uploads(s3_server.bucket)
        return [each for each in uploads if bucket.endswith(each["Key"].partition("/check")[0])]

    with Job(command(*settings, f"run.dir={tmp_path}/a")) as job:
        job.until(lambda: held(bucket))
        s3_server.set_mode("slow")
        job.until(lambda: time.sleep(1) or unfinished())
        job.process.kill()
        job.wait()
    s3_server.set_mode("")
    step = max(held(bucket))
    assert unfinished()
    run = train(tmp_path / "b", *settings, f"train.stop_after={step + 1}")
    assert f"resumes after step {step}" in run.result.stdout and not unfinished()
    assert len(Storage(bucket).find("checkpoints")) == 4 * len(held(bucket))


def test_a_listing_of_more_than_one_page_is_read_whole(unbroken, bucket, s3_server, tmp_path):
    train(tmp_path / "a", *BASE, mirrored(bucket), "train.stop_after=4")
    strangers = {f"{bucket}/checkpoints/a-{number}": b"mine" for number in range(1100)}
    s3_server.client().pipe(strangers)
    run = train(tmp_path / "b", *BASE, mirrored(bucket))
    assert "resumes after step 4" in run.result.stdout and run.sha == unbroken.sha
    assert len(Storage(bucket).find("checkpoints")) == 1100 + 4 * len(held(bucket))


def test_a_mirror_of_format_1_opens_and_a_later_format_is_refused(tmp_path, cache):
    mirror = shutil.copytree(TESTS / "released/mirror-1", tmp_path / "mirror")
    assert ": paused" in hvdtrain("status", mirror).stdout
    settings = ["--config-path", TESTS / "released/run-1", "train.stop_after=null"]
    run = train(tmp_path / "restored", *settings, mirrored(mirror))
    assert "resumes after step 3" in run.result.stdout
    torch.testing.assert_close(run.weights, train(tmp_path / "new", *settings).weights)
    (mirror / "mirror.json").write_text('{"format": 2}')
    hvdtrain("status", mirror).refused("newer hvdtrain")
