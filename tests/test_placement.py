"""Placement over made-up inventories."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import UsageError
from hvdtrain.config.checks import to_config
from hvdtrain.distributed.inventory import Gpu, Inventory
from hvdtrain.distributed.placement import place


def rank(host="a", gpus=0, mask=None, model="V100", machine=None, cores=range(32), **facts):
    machine = machine or host
    present = tuple(Gpu(f"{machine}-{index}", model) for index in range(gpus))
    visible = present if mask is None else tuple(present[index] for index in mask)
    facts = {
        "visible": visible,
        "mask": None if mask is None else ",".join(map(str, mask)),
        **facts,
    }
    return Inventory(host, machine, frozenset(cores), present=present, **facts)


def placed(ranks, exact=False, **cluster):
    return place(ranks, to_config({"cluster": cluster, "train": {"exact": exact}}))


def uuids(placement):
    return [each.gpu.uuid for each in placement.ranks]


def test_unequal_hosts_pin_by_local_rank():
    placement = placed([rank("a", 3)] * 3 + [rank("b", 1)])
    assert [each.device for each in placement.ranks] == [
        "cuda:0",
        "cuda:1",
        "cuda:2",
        "cuda:0",
    ]
    assert not placement.warnings


def test_mask_is_honoured_and_hidden_gpus_are_mentioned():
    placement = placed([rank("a", 4, mask=[3, 1])] * 2)
    assert uuids(placement) == ["a-3", "a-1"]
    assert "2 of 4 GPUs on a will be idle" in placement.warnings[0]
    assert "CUDA_VISIBLE_DEVICES=3,1" in placement.warnings[0]


def test_a_mask_for_each_rank_as_slurm_gives():
    placement = placed([rank("a", 2, mask=[1]), rank("a", 2, mask=[0])])
    assert uuids(placement) == ["a-1", "a-0"]
    assert {each.device for each in placement.ranks} == {"cuda:0"}


def test_chosen_gpus_per_host():
    ranks = [rank("a.example", 4)] * 2 + [rank("b", 2)] * 2
    assert uuids(placed(ranks, gpus={"a": [2, 3]})) == ["a.example-2", "a.example-3", "b-0", "b-1"]


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        ([rank("a", 2)] * 3, {}, "a has 3 ranks but 2 GPUs.*\n.*horovodrun -np 2,"),
        ([rank("a", 2)] * 2 + [rank("b", 1)] * 2, {}, "b has 2 ranks.*\n.*-np 3 -H a:2,b:1"),
        ([rank("a", 2, mask=[0])] * 2, {}, "CUDA_VISIBLE_DEVICES=0"),
        ([rank(h, 1, machine="m") for h in "ab"], {}, "b has 1 rank but 0 GPUs"),
        ([rank("a", 1), rank("b", 0)], {}, "b has no usable GPU"),
        ([rank("a", 0)], {"device": "cuda"}, "cluster.device=cpu"),
        (
            [rank("a", 8, visible=(), torch_has_cuda=False)],
            {},
            "8 x V100, but torch is a CPU build",
        ),
        ([rank("a", 8, visible=())], {}, "CUDA does not start"),
        ([rank("a", 2)], {"gpus": [5]}, "names GPU 5, but a has 2"),
        ([rank("a", 1), rank("b", 1, model="A100")], {"exact": True}, "A100 and V100"),
    ],
)
def test_impossible_placement_is_refused_with_a_remedy(ranks, settings, message):
    with pytest.raises(UsageError, match=message):
        placed(ranks, **settings)


@pytest.mark.parametrize(
    ("ranks", "settings", "reason"),
    [
        ([rank("a", 8)], {}, "horovodrun -np 8"),
        ([rank("a", 8)], {"device": "cpu"}, "cluster.device=cpu"),
        ([rank("a", 8)], {"gpus": [4]}, "cluster.gpus"),
        ([rank("a", 8, mask=[])], {}, "CUDA_VISIBLE_DEVICES="),
    ],
)
def test_an_unused_gpu_is_never_silent(ranks, settings, reason):
    (warning,) = placed(ranks, **settings).warnings
    assert reason in warning


@given(st.permutations(range(5)), st.lists(st.sets(st.integers(0, 4)), min_size=5, max_size=5))
def test_overlapping_masks_get_a_gpu_each_whenever_that_is_possible(own, extras):
    ranks = [rank("a", 5, mask=sorted({gpu, *more})) for gpu, more in zip(own, extras, strict=True)]
    assert len(set(uuids(placed(ranks)))) == 5


@pytest.mark.parametrize(
    ("ranks", "settings", "threads"),
    [
        ([rank()] * 4, {}, [8] * 4),
        ([rank(quota=4.0)] * 2, {}, [2, 2]),
        ([rank(cores=range(4)), rank(cores=range(4, 6))], {}, [4, 2]),
        ([rank(h, machine="m", cores=range(2)) for h in "abc"], {}, [1] * 3),
        ([rank()], {"exact": True}, [1]),
        ([rank()], {"threads": 3}, [3]),
    ],
)
def test_usable_cores_are_shared_out(ranks, settings, threads):
    assert [placement.threads for placement in placed(ranks, **settings).ranks] == threads


@given(st.integers(1, 4), st.integers(1, 3), st.data())
def test_ranks_share_gpus_evenly_and_only_when_they_must(gpus, sharing, data):
    count = data.draw(st.integers(1, gpus * sharing))
    placement = placed([rank("a", gpus)] * count, ranks_per_gpu=sharing)
    loads = [uuids(placement).count(f"a-{index}") for index in range(gpus)]
    assert sum(loads) == count and max(loads) - min(loads) <= 1
    assert placement.shares_gpus == any("share a GPU" in w for w in placement.warnings)
    assert placement.shares_gpus == (count > gpus)
    with pytest.raises(UsageError, match=f"cluster.ranks_per_gpu={sharing + 1}"):
        placed([rank("a", gpus)] * (gpus * sharing + 1), ranks_per_gpu=sharing)


def test_gpu_rank_with_under_four_cores_is_warned_of():
    assert not placed([rank("a", 2, cores=range(8))] * 2).warnings
    (warning,) = placed([rank("a", 2, cores=range(7))] * 2).warnings
    assert "ranks 0-1 (a), with 3 cores a rank" in warning


def test_little_locked_memory_matters_only_with_infiniband_between_hosts():
    tight = rank("a", 1, infiniband=("mlx5_0:1",), locked_memory=2**16)
    assert not placed([tight]).warnings
    (warning,) = placed([tight, rank("b", 1, locked_memory=2**16)]).warnings
    assert "on a, with locked memory up to 66 kB" in warning


def test_gpu_whose_mig_slice_works_is_not_called_idle():
    assert not placed([rank("a", 1, visible=(Gpu("MIG-1", "A100 MIG 1g.5gb"),))]).warnings
