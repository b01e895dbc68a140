"""The ways in which replicas agree, who computes what, and compiling."""

import collections
import itertools

import pytest
import torch
from harness import PLAIN_TORCH, hvdtrain, toy, traced, train
from toys import LanguageModel, Sentences

from hvdtrain.cli.arguments import load_config
from hvdtrain.config.sources import Sources
from hvdtrain.training.parallel.bucket import bucket_megabytes


@pytest.mark.parametrize(
    ("overrides", "megabytes", "on_gpu", "expected"),
    [
        ("", 1, False, 0.5),
        ("sync=fp16", 32, False, 2),
        ("", 160, True, 10),
        ("", 1600, True, 25),
        ("train.bucket_mb=7", 32, False, 7),
        ("train.overlap=false", 32, False, 4),
        ("sync=powersgd", 32, False, 4),
    ],
)
def test_buckets_are_finer_where_they_cross_a_link(overrides, megabytes, on_gpu, expected):
    config = load_config(Sources(), overrides.split())
    weights = [
        torch.empty(megabytes * 2**18, device="meta", requires_grad=n) for n in (True, False)
    ]
    assert bucket_megabytes(config, weights, on_gpu, between_hosts=True) == expected
    assert bucket_megabytes(config, weights, on_gpu, False) == config.train.bucket_megabytes(on_gpu)


def test_fp16_halves_the_bytes_survives_a_surge_and_resumes_bit_identically(tmp_path):
    settings = toy("centre", "model.surge=1e6", "optim.clip_norm=1", "train.max_steps=10")
    settings += ["log.every_steps=1", "batch.per_step=2"]
    ring = train(tmp_path / "ring", *settings, ranks=2)
    half = train(tmp_path / "half", *settings, "sync=fp16", ranks=2)
    norms = [[line["grad_norm"] for line in run.steps] for run in (ring, half)]
    assert norms[1] == pytest.approx(norms[0], rel=2e-2) and norms[1][2] > 1e6
    assert half.summary["skipped_steps"] == 0 and half.sha != ring.sha
    # A bucket of 64 values. Steps 1 and 3 send it whole, and step 3 as halves first.
    sent = [run.summary["timing"]["ranks"][0]["bytes_sent"] for run in (ring, half)]
    assert sent[0] - sent[1] == 64 * 2 * (8 - 1)
    train(tmp_path / "again", *settings, "sync=fp16", "train.stop_after=5", ranks=2)
    assert train(tmp_path / "again", *settings, "sync=fp16", ranks=2).sha == half.sha


def test_local_steps_match_a_plain_loop_with_an_outer_momentum(tmp_path):
    settings = toy("sentences", f"model.trace={tmp_path}/trace", "data.val=null", "batch.size=3")
    settings += ["sync=local", "sync.local_steps=3", "optim.momentum=0", "optim.weight_decay=0"]
    run = train(tmp_path / "run", *settings, "train.max_steps=7", "log.every_steps=1", ranks=2)
    data, replicas = Sentences(), [LanguageModel(), LanguageModel()]
    start, momentum = torch.nn.utils.parameters_to_vector(replicas[0].parameters()).detach(), 0
    for step, entries in itertools.groupby(traced(tmp_path / "trace"), lambda entry: entry["step"]):
        for entry in entries:
            model = replicas[entry["rank"]]
            loss, count = model.loss(data.collate(entry["ids"]))
            (loss / count).backward()
            torch.optim.SGD(model.parameters(), run.steps[step - 1]["lr"]).step()
            model.zero_grad()
        if step in (3, 6, 7):
            ends = [torch.nn.utils.parameters_to_vector(r.parameters()).detach() for r in replicas]
            change = start - sum(ends) / 2
            momentum = 0.5 * momentum + change
            start = start - 0.7 * (change + 0.5 * momentum)
            for model in replicas:
                torch.nn.utils.vector_to_parameters(start.clone(), model.parameters())
    torch.testing.assert_close(run.weights, replicas[0].state_dict())


def test_local_steps_resume_with_their_outer_momentum(tmp_path):
    # Each rank's own optimizer state is not saved, so it has none here.
    settings = toy("centre", "sync=local", "sync.local_steps=2", "optim.momentum=0")
    settings += ["train.max_steps=8"]
    unbroken = train(tmp_path / "unbroken", *settings, ranks=3)
    train(tmp_path / "run", *settings, "train.stop_after=4", ranks=3)
    assert train(tmp_path / "run", *settings, ranks=3).sha == unbroken.sha


def test_local_steps_resume_on_more_ranks_with_idle_ones_and_then_as_a_ring(tmp_path):
    settings = toy("pictures", "batch.size=10", "batch.per_step=3", "train.epochs=8")
    train(tmp_path, *settings, "sync=local", "train.stop_after=6", ranks=2)
    assert (
        train(tmp_path, *settings, "sync=local", "train.stop_after=25", ranks=3).summary["step"]
        == 25
    )
    result = hvdtrain("--config-path", tmp_path, "sync=ring", "train.stop_after=null")
    assert result.status == 0 and "Finished at step 32" in result.stdout, result.output
    assert float(result.stdout.rsplit("accuracy ", 1)[1].split()[0]) > 0.9


@pytest.mark.launches
def test_a_slow_rank_gets_fewer_microbatches_and_the_result_stays(tmp_path):
    settings = toy("pictures", "model._target_=toys.Lagging", "batch.size=2", "batch.per_step=10")
    settings += ["train.exact=true", "train.max_steps=20", "data.val=null"]
    speed = ["batch.deal=speed", "loader.workers=1", f"model.trace={tmp_path}/trace"]
    assert (
        train(tmp_path / "speed", *settings, *speed, ranks=2).sha
        == train(tmp_path / "one", *settings).sha
    )
    late = collections.Counter(e["rank"] for e in traced(tmp_path / "trace") if e["step"] > 10)
    assert late[0] > late[1] > 0


@pytest.mark.timeout(600)
@pytest.mark.launches
def test_a_compiled_model_trains_on_two_ranks_like_a_plain_one(tmp_path):
    settings = toy("pictures", "model._target_=toys.Chatty", "model.dropout=0", "batch.size=16")
    settings += ["train.max_steps=4", "log.every_steps=1", "batch.per_step=2"]
    plain = train(tmp_path / "plain", *settings)
    options = {
        "ranks": 2,
        "timeout": 500,
        "env": {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels"), **PLAIN_TORCH},
    }
    compiled = train(
        tmp_path / "run", *settings, "train.compile=true", "cluster.hang_timeout=20", **options
    )
    assert list((tmp_path / "kernels").rglob("*.so"))
    torch.testing.assert_close(compiled.weights, plain.weights, atol=1e-5, rtol=1e-4)
    assert [line["mean_id"] for line in compiled.steps] == [line["mean_id"] for line in plain.steps]
