"""Shards at URLs, through a cache that is smaller than they are."""

import functools
import gzip
import http.server
import io
import threading
import time

import numpy as np
import pytest
import shard_writers as write
from harness import Job, Run, command, hvdtrain, toy, train
from PIL import Image

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.fetcher import Fetcher
from hvdtrain.data.formats import remote, shard_cache
from hvdtrain.data.formats.shard_cache import ShardCache
from hvdtrain.data.plan import Position
from hvdtrain.data.source import Source
from hvdtrain.errors import FetchError
from hvdtrain.recipes.image import WebDatasetImages

pytestmark = pytest.mark.usefixtures("cache")

EXACT = ["train.exact=true", "batch.size=2", "batch.per_step=2", "batch.shard_window=2"]
EXACT += ["data.val=null", "train.epochs=2", "checkpoint.every_steps=999"]


def write_images(folder, writer=write.tar, count=16):
    """Write shards of 4 images. Returns a quarter of their size, in gigabytes."""
    folder.mkdir()
    for number in range(count):
        examples = []
        for label in range(4):
            pixels = np.random.default_rng([number, label]).integers(
                256, size=(8, 8, 3), dtype=np.uint8
            )
            Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
            examples.append((content.getvalue(), label))
        (folder / f"part-{number:02}").write_bytes(writer(examples))
    return sum(file.stat().st_size for file in folder.iterdir()) / 4e9


def images(kind, path):
    return toy(
        "centre",
        f"data={kind}",
        "model=resnet8",
        f"data.train.path='{path}'",
        "data.train.image_size=8",
        *EXACT,
    )


def held(cache):
    return ShardCache(cache / "remote", 0).held_bytes()


@pytest.fixture
def downloads(monkeypatch):
    """Collect the thread and the name of each download."""
    found, download = [], remote.RemoteFile.download

    def noting(file, target):
        found.append((threading.current_thread().name, file.name))
        download(file, target)

    monkeypatch.setattr(remote.RemoteFile, "download", noting)
    return found


def maker(size):
    return lambda scratch: (file := scratch / "made").write_bytes(bytes(size)) and file


def test_the_shard_used_longest_ago_makes_room_and_what_a_killed_job_left_is_cleared(tmp_path):
    cache = ShardCache(tmp_path, 30)
    for name in "abc":
        cache.replace(name, 10, maker(10))
    cache.touch("a")
    (tmp_path / "coming/killed.999").mkdir()
    cache.replace("d", 10, maker(10))
    assert sorted(file.name for file in tmp_path.glob("[sc]*/*")) == ["a", "c", "d"]
    cache.replace("e", 5, maker(20))  # it grew in unpacking
    assert sorted(file.name for file in tmp_path.glob("shards/*")) == ["d", "e"]


def test_readers_share_one_download_and_count_each_others_room(tmp_path):
    cache, made, sizes = ShardCache(tmp_path, 30), [], []

    def slowly(scratch):
        made.append(scratch.name)
        file = maker(10)(scratch)
        time.sleep(0.1)
        with cache._lock("all"):
            sizes.append(sum(f.stat().st_size for f in tmp_path.rglob("*") if f.is_file()))
        return file

    for name in "abc":
        cache.replace(name, 10, maker(10))
    readers = [threading.Thread(target=cache.open, args=(name, 10, slowly)) for name in "ddeedd"]
    [each.start() for each in readers], [each.join() for each in readers]
    assert sorted(made) == ["d.10", "e.10"] and max(sizes) == 30


def test_shards_are_fetched_ahead_of_the_plan_and_each_once_in_an_epoch(
    tmp_path, downloads, monkeypatch
):
    monkeypatch.setattr(shard_cache, "_limit", [write_images(tmp_path / "data") * 1e9])
    source = Source(WebDatasetImages(f"file://{tmp_path}/data"), "data.train")
    plan = source.plan(BatchConfig(size=2, shard_window=2), 0, epochs=1)
    downloads.clear()
    fetcher = Fetcher(source, plan.steps(Position(1)), 1, 2)
    with fetcher:
        for number, step in enumerate(plan.steps(Position(1)), 1):
            fetcher.reached(number, 0)
            while (
                fetcher._needed.get(
                    shard := source.dataset.shard_set.shard_of(step.microbatches[0].examples[-1]), 0
                )
                < number
            ):
                time.sleep(0.005)
            for index in step.microbatches[0].examples:
                source.dataset.read(index)
            if number == 1:  # the second window comes while the first is read
                while len(fetcher._needed) < 4:
                    time.sleep(0.005)
            assert held(shard.cache.folder.parent) <= shard.cache.limit
    threads, names = zip(*downloads, strict=True)
    assert 12 <= len(names) == len(set(names)) and threads.count("fetcher") >= len(threads) - 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "writer"),
    [
        ("webdataset", write.tar),
        ("tfrecord", write.tfrecord),
        ("tfrecord", lambda e: gzip.compress(write.tfrecord(e))),
    ],
)
def test_remote_shards_give_the_local_result_at_any_size_of_cache(tmp_path, cache, kind, writer):
    quarter = write_images(tmp_path / "data", writer, 12)
    local = train(tmp_path / "local", *images(kind, tmp_path / "data"))
    settings = images(kind, f"file://{tmp_path}/data/part-{{00..11}}")
    train(
        tmp_path / "run", *settings, f"loader.cache_gb={2 * quarter}", "train.stop_after=5", ranks=2
    )
    for file in cache.glob("remote/shards/*"):
        file.unlink()
    run = train(tmp_path / "run", *settings, f"loader.cache_gb={quarter}", ranks=2)
    assert run.sha == local.sha and 0 < held(cache) <= quarter * 1e9


@pytest.mark.parametrize(
    ("path", "more", "phrase"),
    [
        (
            "file://{}/data",
            ["batch.shard_window=null"],
            "Set batch.shard_window=2, or raise loader.cache_gb",
        ),
        ("file://{}/data", ["loader.cache_gb=1e-9"], "Raise loader.cache_gb"),
        ("file://{}/none", [], "Check the URL"),
        ("file://{}/data/*.tar", [], "No shard is at"),
        ("nowhere://{}", [], "fsspec does not take that URL"),
        ("ftp://ann:hush@127.0.0.1{}", [], "has credentials in its URL"),
    ],
)
def test_remote_data_that_cannot_work_is_refused(tmp_path, path, more, phrase):
    limit = f"loader.cache_gb={write_images(tmp_path / 'data')}"
    result = hvdtrain(
        *images("webdataset", path.format(tmp_path)), limit, *more, f"run.dir={tmp_path}/run"
    )
    result.refused(phrase)
    assert "hush" not in result.output


def test_a_shard_that_has_changed_is_refused(tmp_path, cache):
    write_images(tmp_path / "data", count=2)
    (data := WebDatasetImages(f"file://{tmp_path}/data")).prepare()
    for file in cache.glob("remote/shards/*"):
        file.unlink()
    (tmp_path / "data/part-00").write_bytes((tmp_path / "data/part-01").read_bytes())
    with pytest.raises(FetchError, match="part-00 has changed since the job began"):
        data.read(0)


def test_a_long_outage_ends_the_job_and_costs_no_examples(tmp_path, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    settings = [
        *images("webdataset", f"file://{tmp_path}/data"),
        f"loader.cache_gb={write_images(tmp_path / 'data')}",
    ]
    get_file = LocalFileSystem.get_file

    def failing(*arguments, **options):
        if (tmp_path / "run/config.yaml").exists():
            raise ConnectionError("no route")
        get_file(*arguments, **options)

    monkeypatch.setattr(LocalFileSystem, "get_file", failing)
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    result = hvdtrain(*settings, "loader.max_unreadable=99", f"run.dir={tmp_path}/run")
    result.refused("could not be fetched", "no route", "This may be temporary", status=1)


def test_a_glob_over_http_finds_the_files_and_their_sizes(tmp_path):
    for name, size in (("a.bin", 3), ("b.bin", 5), ("c.txt", 1)):
        (tmp_path / name).write_bytes(bytes(size))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        files, _ = remote.list_remote(f"http://127.0.0.1:{server.server_port}/*.bin")
        server.shutdown()
    assert [(file.name, file.size) for file in files] == [("a.bin", 3), ("b.bin", 5)]


def test_a_part_of_a_file_on_s3_is_the_part_asked_for(s3_server, bucket):
    content = bytes(range(200))
    s3_server.client().pipe_file(f"{bucket}/a.bin", content)
    (file,), _ = remote.list_remote(bucket)
    for start, count in ((0, 10), (30, 10), (190, 99), (0, 999), (200, 1)):
        assert file.read(start, count) == content[start : start + count]


def test_s3_gives_the_local_result_though_its_server_is_away_for_ten_seconds(
    tmp_path, cache, s3_server, bucket
):
    quarter = write_images(tmp_path / "data")
    for file in (tmp_path / "data").iterdir():
        s3_server.client().pipe_file(f"{bucket}/{file.name}", file.read_bytes())
    local = train(tmp_path / "local", *images("webdataset", tmp_path / "data"))
    settings = [*images("webdataset", bucket), f"loader.cache_gb={quarter}", "loader.workers=1"]
    with Job(command(*settings, "cluster.threads=1", f"run.dir={tmp_path}/run", ranks=2)) as job:
        job.until("step 1/")
        s3_server.set_mode("down")
        back = time.monotonic() + 10
        job.until(lambda: time.monotonic() > back)
        s3_server.set_mode("")
        result = job.wait()
    assert result.status == 0 and "Traceback" not in result.output, result.output
    assert Run(tmp_path / "run").sha == local.sha and 0 < held(cache) <= quarter * 1e9
