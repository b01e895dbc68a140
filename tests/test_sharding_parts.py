"""The parts of sharding that need no second rank."""

import itertools
import json
import math

import pytest
import torch
from harness import hvdtrain, toy
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from transformer import Initialized, Transformer

from hvdtrain import UsageError
from hvdtrain.checkpoint.shards import Split, own_rows
from hvdtrain.checkpoint.tensor_files import TensorFile, drop_pages
from hvdtrain.cli.arguments import load_config
from hvdtrain.config.sources import Sources
from hvdtrain.distributed.placement import shard_places
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.recipes.image import ResNet
from hvdtrain.training.building.blueprint import Blueprint
from hvdtrain.training.footprint import require_fit
from hvdtrain.training.parallel.bucket import Bucket, bucket_spans
from hvdtrain.training.parallel.sharded.blocks import find_units
from hvdtrain.training.parallel.sharded.owners import assign_owners

SHAPES = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(torch.Size)


@given(SHAPES, st.integers(1, 5), st.integers(1, 3))
def test_rows_are_divided_as_torch_chunks_them_and_gathered_once(shape, parts, hosts):
    split, whole = Split.by_rows(shape, [*range(parts)] * hosts), torch.arange(math.prod(shape))
    chunks = [chunk.flatten().tolist() for chunk in whole.view(shape).chunk(parts)]
    chunks += [[]] * (parts - len(chunks))
    assert [whole[a:b].tolist() for a, b in split.spans] == chunks * hosts
    assert [
        own_rows(whole.view(shape), n, parts).flatten().tolist() for n in range(parts)
    ] == chunks
    sent = [whole[where] for window in split.windows(torch.int64, once=True) for where in window]
    assert torch.cat(sent).equal(whole)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=6), st.integers(1, 5))
def test_spans_of_a_bucket_are_what_each_rank_receives(lengths, ranks):
    named = {str(n): nn.Parameter(torch.zeros(length)) for n, length in enumerate(lengths)}
    spans = list(bucket_spans(named.values(), ranks))
    for rank in range(ranks):
        bucket = Bucket(0, named, rank, ranks)
        bucket.own.fill_(1)
        for view, by_rank in zip(bucket.views, spans, strict=True):
            assert view.nonzero().flatten().tolist() == list(range(*by_rank[rank]))


@given(st.lists(st.integers(1, 99), min_size=1, max_size=20), st.integers(1, 5))
def test_owners_loads_differ_by_one_tensor_at_most(lengths, places):
    owners = assign_owners({n: torch.empty(size) for n, size in enumerate(lengths)}, places)
    loads = [sum(lengths[n] for n in owners if owners[n] == place) for place in range(places)]
    assert max(loads) - min(loads) <= max(lengths)


def test_file_written_in_any_order_is_read_by_safetensors(tmp_path):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "é": torch.randn(3, 2).bfloat16().T,
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.empty(0, 4),
        "large": torch.randn(600, 600),
    }
    file = TensorFile(tmp_path / "file", tensors)
    for name in reversed(tensors):
        file.write(name, tensors[name])
    loaded, kept = load_file(tmp_path / "file"), tensors["large"].clone()
    drop_pages(loaded["large"]), drop_pages(tensors["large"])
    torch.testing.assert_close(loaded, {**tensors, "large": kept}, rtol=0, atol=0)
    assert tensors["large"].equal(kept)


def test_export_initializes_all_blocks_in_the_memory_of_one(monkeypatch):
    addresses, initialize = set(), Initialized.initialize

    def watched(self, module):
        initialize(self, module)
        if module is self:
            addresses.update(block.down.weight.data_ptr() for block in self.blocks)

    monkeypatch.setattr(Initialized, "initialize", watched)
    config = load_config(Sources(), ["~model", "+model._target_=transformer.Initialized"])
    weights = Transformer().state_dict()
    task = Blueprint.of(config, {}, torch.device("cpu"), lazy=True).backed_by(dict(weights))
    assert len(addresses) == 1
    torch.testing.assert_close(task.state_dict(), weights, rtol=0, atol=0)


def test_units_are_the_repeated_blocks():
    def names(model, *named):
        return list(find_units(model, named).values())

    assert names(Transformer()) == ["blocks.0", "blocks.1", "blocks.2"]
    assert names(Transformer(), "blocks.*.up") == ["blocks.0.up", "blocks.1.up", "blocks.2.up"]
    assert len(names(ResNet(10, depth=20))) == 9
    layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4))
    assert names(layers) == ["0", "2", "3"]
    layers[3].weight = layers[2].weight
    assert names(layers) == ["0"]


def test_hosts_must_have_equal_ranks_to_shard_within_them():
    assert shard_places(["a", "b", "a", "b"], within_host=True) == [0, 0, 1, 1]
    assert shard_places(["a", "a", "b"], within_host=False) == [0, 1, 2]
    with pytest.raises(UsageError, match="2 on a, 1 on b"):
        shard_places(["a", "a", "b"], within_host=True)


class ThreeHosts(World):
    size = 24

    def __init__(self):
        self.hosts = [f"server{2 + rank // 8}" for rank in range(24)]

    def exchange(self, value):
        return [value] * 24


@pytest.mark.parametrize(
    ("gigabytes", "remedy"),
    [
        (80, "Set train.shard=optimizer,"),
        (24, "Set train.shard=weights train.shard_within=host,"),
        (16, "Set train.shard=weights,"),
        (8, r"it would fit on \d\d ranks"),
        (2, "name smaller layers"),
    ],
)
def test_model_that_does_not_fit_is_told_the_cheapest_override(gigabytes, remedy):
    with torch.device("meta"):
        task = Transformer(width=4096, hidden=16384, layers=32, words=32000)
    task.register_buffer("graph", torch.eye(3).to_sparse(), persistent=False)
    config = load_config(Sources(), ["optim=adamw"])
    require_fit(ThreeHosts(), task, config, 110e9)
    with pytest.raises(SharedError, match=f"take 105.2 GB on each rank.*{remedy}"):
        require_fit(ThreeHosts(), task, config, gigabytes * 1e9)


def test_plan_gives_each_levels_memory():
    words = ["plan", *toy("transformer", "optim=adamw", "--ranks", 8, "--ranks-per-host", 4)]
    memory = json.loads(hvdtrain(*words, "--json").stdout)["memory"]
    states = {level: sizes["state"] / 15_823 for level, sizes in memory["levels"].items()}
    assert states == {"none": 16, "optimizer": 9, "weights": 2, "weights_within_host": 4}
    kept = [
        json.loads(hvdtrain(*words, "--json", f"batch.size={size}", "data.train.count=512").stdout)
        for size in (8, 16, 32)
    ]
    ratios = [b / a for a, b in itertools.pairwise(k["memory"]["activations"] for k in kept)]
    assert ratios == pytest.approx([2, 2], rel=0.05)
    assert "train.shard=weights train.shard_within=host" in hvdtrain(*words).stdout
