"""Weights & Biases, offline, and MLflow's own server on loopback."""

import json
import socket
import struct
import sys
import urllib.request

import pytest
from harness import Job, Run, hvdtrain, toy, train
from pictured import HOSTILE
from PIL import Image

from hvdtrain.recipes.tracking import as_path

NOTED = toy("pictures", "train.max_steps=4", "log.every_steps=1", "eval.every_steps=2")
NOTED += ["hooks.notes._target_=pictured.Notes", "checkpoint.every_steps=2"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def no_login(tmp_path, monkeypatch):
    """W&B finds no key, reports nothing, and knows only a server on loopback, which is unused."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in ("API_KEY", "IDENTITY_TOKEN_FILE", "MODE"):
            monkeypatch.delenv(f"WANDB_{name}", raising=False)
        for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb"))
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        yield
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def wandb_records(file):
    """It is a LevelDB log: after a header, records in pieces that stay within blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        size, kind = struct.unpack_from("<HB", content, at + 4)
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.launches
def test_wandb_gets_one_run_with_every_step_also_those_that_come_again(
    no_login, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = [*NOTED, "log.wandb=digits", "cluster.env.PRIVATE=hunter2"]
    train(tmp_path / "run", *settings, "train.stop_after=3")
    run = train(tmp_path / "run", *settings, "run.resume_from=2")
    assert "log.wandb" not in run.result.stderr
    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    starts = [(r.run.run_id, r.run.project) for r in records if r.HasField("run")]
    assert set(starts) == {(json.loads((run.path / "run.json").read_text())["id"], "digits")}
    rows = [as_dict(r.history.item) for r in records if r.HasField("history")]
    losses = [(row["job"], row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert [loss[:2] for loss in losses] == [(1, 1), (1, 2), (1, 3), (2, 3), (2, 4)]
    assert {step: loss for _, step, loss in losses} == {e["step"]: e["loss"] for e in run.steps}
    assert any((r.metric.glob_name, r.metric.step_metric) == ("*", "step") for r in records)
    config = as_dict(item for r in records for item in r.config.update)
    assert config["train.max_steps"] == 4 and b"hunter2" not in files[0].read_bytes()

    def last_file(name):
        key = f"{name}.path"
        return files[-1].parent / "files" / [row[key] for row in rows if key in row][-1]

    assert Image.open(last_file("val/grey/image")).getpixel((0, 0)) == 4
    assert last_file(f"{as_path(HOSTILE)}/text").read_text() == "<pre>&lt;b&gt;4&lt;/b&gt;</pre>"
    assert last_file("end/text").read_text() == "<pre>finished</pre>"


@pytest.mark.launches
def test_wandb_with_no_login_is_refused_before_step_1(no_login, tmp_path):
    result = hvdtrain(*NOTED, "log.wandb=digits", f"run.dir={tmp_path}/run")
    result.refused("log.wandb cannot start", "wandb login", "WANDB_MODE=offline")
    assert Run(tmp_path / "run").steps == []


def test_the_short_key_and_the_long_one_together_are_refused(tmp_path):
    writer = "log.writers.wandb._target_=toys.Diary"
    result = hvdtrain(*NOTED, "log.wandb=digits", writer, f"run.dir={tmp_path}")
    result.refused("log.wandb and log.writers.wandb are both set")


def test_a_name_becomes_a_path_that_stays_below_and_apart():
    names = ["val/samples", "../x", "__/x", "/x", "a b", "a_b", "é" * 200]
    paths = list(map(as_path, names))
    assert paths[0] == names[0] and len(set(paths)) == len(names)
    assert not any("." in path or path[0] == "/" or len(path) > 110 for path in paths)


@pytest.fixture
def mlflow_server(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    uri = f"http://127.0.0.1:{(port := free_port())}"
    words = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    words += ["--workers=1", f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"]

    def answers():
        try:
            return urllib.request.urlopen(f"{uri}/health", timeout=5).read()
        except OSError:
            return False

    with Job(words, cwd=tmp_path) as server:
        server.until(answers, timeout=200)
        yield uri


@pytest.mark.launches
def test_mlflows_server_gets_one_run_across_a_resume_with_text_and_images(mlflow_server, tmp_path):
    settings = [*NOTED, f"log.mlflow={mlflow_server}"]
    train(tmp_path / "run", *settings, "train.stop_after=3")
    run = train(tmp_path / "run", *settings, "run.resume_from=2")
    assert "log.mlflow" not in run.result.stderr
    import mlflow

    client = mlflow.MlflowClient(mlflow_server)
    (found,) = client.search_runs([client.get_experiment_by_name("hvdtrain").experiment_id])
    assert found.info.status == "FINISHED" and found.data.params["train.max_steps"] == "4"
    assert found.data.metrics["val/accuracy"] == run.summary["val"]["accuracy"]
    losses = client.get_metric_history(run_id := found.info.run_id, "train/loss")
    assert {e.step: e.value for e in losses} == {e["step"]: e["loss"] for e in run.steps}
    texts = client.list_artifacts(run_id, f"texts/{as_path(HOSTILE)}")
    assert [text.path[-5:] for text in texts] == ["1.txt", "2.txt", "3.txt", "4.txt"]
    with open(client.download_artifacts(run_id, texts[-1].path, str(tmp_path))) as file:
        assert file.read() == "<b>4</b>"
    image = client.download_artifacts(run_id, "images/val/grey/step-00000004.png", str(tmp_path))
    assert Image.open(image).getpixel((0, 0)) == 4
