import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from harness import execute, hvdtrain, toy, train
from test_placement import rank

from hvdtrain import UsageError
from hvdtrain.cli.arguments import Parser
from hvdtrain.cli.foreign_flags import EQUIVALENTS
from hvdtrain.config.checks import to_config
from hvdtrain.distributed import compilers, device, nccl_log, network
from hvdtrain.distributed.allreduce_check import describe_links, unused_infiniband
from hvdtrain.distributed.inventory import Gpu, Inventory
from hvdtrain.distributed.nccl_log import read_choices
from hvdtrain.distributed.placement import place
from hvdtrain.distributed.preflight import differences, launch_problem
from hvdtrain.launch.doctor.findings import of_compute, of_links


def test_the_odd_rank_is_named_even_if_it_is_rank_0():
    facts = [{"torch": "2.1", "os": "a"}, {"torch": "2.2", "os": "a"}, {"torch": "2.2", "x": 1}]
    assert differences(facts) == {"torch": ("2.1", "2.2", [0])}


@pytest.mark.parametrize(
    ("started", "untraced", "problem"),
    [
        ({"b": 2, "a": 4}, [], None),
        ({"a": 4, "node7": 2}, ["b"], None),
        ({"a": 4, "node7": 2}, [], "b has 0 of 2"),
        ({"a": 4}, ["b"], "6 slots, but 4 processes started (4 on a): b has 0 of 2"),
        ({"a": 3, "b": 3}, [], "a has 3 of 4"),
        ({"a": 4, "b": 2, "c": 1}, [], "1 on c"),
    ],
)
def test_named_cluster_is_compared_with_what_started(started, untraced, problem):
    found = launch_problem({"a": 4, "b": 2}, started, untraced)
    assert found is None if problem is None else problem in found


def test_busy_gpu_and_emulated_bf16_are_warned_about():
    gpus = (Gpu("0", "V100", bf16=False), Gpu("1", "V100", processes=1, bf16=False))
    host = Inventory("a", "m", frozenset(range(8)), visible=gpus, present=gpus)
    config = to_config({"train": {"precision": "bf16"}})
    busy, emulated = place([host] * 2, config).warnings
    assert "Another job is on the GPU of rank 1 (a)" in busy and "precision=fp16" in emulated
    assert not place([rank("a", 1)], config).warnings


def test_nccl_log_gives_network_and_transports():
    log = """
        a:1:1 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.0.1<0>
        a:1:1 [0] NCCL INFO Using network IB
        a:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
        a:1:1 [0] NCCL INFO Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA
    """
    assert read_choices(log) == ["IB on mlx5_0, mlx5_1", "NET/IB", "P2P"]
    fallback = "NET/IB : No device found.\nNET/Socket : Using [0]eth0:10.0.0.1<0>\n"
    assert read_choices(f"{fallback}Using network Socket") == ["Socket on eth0"]


@pytest.mark.parametrize("asked", [{}, {"NCCL_DEBUG": "WARN"}])
def test_nccls_warnings_are_kept_for_a_failure_at_the_start_or_later(monkeypatch, capsys, asked):
    monkeypatch.setattr(os, "environ", dict(asked))
    monkeypatch.setattr(nccl_log, "_logs", [])
    with pytest.raises(RuntimeError), nccl_log.nccl_choices(on_gpu=True):
        log = open(os.environ["NCCL_DEBUG_FILE"], "w", buffering=1)  # noqa: SIM115
        log.write("NCCL INFO Bootstrap\nNCCL WARN no socket interface found\n")
        raise RuntimeError("unhandled system error")
    assert nccl_log.nccl_warnings() == ["NCCL WARN no socket interface found"]
    with log:
        log.write("NCCL WARN connection closed\n")
    assert nccl_log.nccl_warnings()[1:] == ["NCCL WARN connection closed"]
    assert ("connection closed" in capsys.readouterr().err) == bool(asked)


def test_active_infiniband_is_found_and_tcp_beside_it_is_warned_of(tmp_path, monkeypatch):
    for port, state in (("mlx5_0/ports/1", "4: ACTIVE"), ("mlx5_1/ports/1", "1: DOWN")):
        (tmp_path / port).mkdir(parents=True)
        (tmp_path / port / "state").write_text(f"{state}\n")
    monkeypatch.setattr(network, "_INFINIBAND", tmp_path)
    host = Inventory("a", "a", frozenset(), infiniband=network.active_infiniband())
    assert describe_links(host, ["IB on mlx5_0"]).endswith("mlx5_0:1; locked memory unlimited")
    assert "leave a over TCP" in unused_infiniband(host, ["Socket on eth0"])[0]
    assert not unused_infiniband(host, ["IB on mlx5_0"])
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert not unused_infiniband(host, ["Socket on eth0"])


@pytest.mark.launches
def test_soft_limits_on_locked_memory_and_open_files_are_raised():
    code = "import hvdtrain.cli.job as j, resource as r\nwith j.joined(j.ClusterConfig()):"
    code += " print(*(len(set(r.getrlimit(k))) for k in (r.RLIMIT_MEMLOCK, r.RLIMIT_NOFILE)))"
    words = ["sh", "-c", 'ulimit -Sl 16 && ulimit -Sn 200 && exec "$@"', "sh", sys.executable]
    assert execute([*words, "-c", code]).stdout == "1 1\n"


@pytest.mark.parametrize("lacking", ["gcc", None])
def test_host_without_a_compiler_gets_prebuilt_kernels_and_no_compile(monkeypatch, lacking):
    monkeypatch.setenv("CC", "no-such-gcc" if lacking else "sh")
    triton = torch.backends.python_native.triton if hasattr(torch, "_native") else None
    if not triton:
        pytest.skip("this torch sends nothing to Triton")
    calls = []
    monkeypatch.setattr(type(triton), "disable", lambda self: calls.append(self))
    device._choose_kernels(to_config({}).train)
    assert len(calls) == bool(lacking)
    with pytest.raises(UsageError, match="needs no-such-gcc") if lacking else nullcontext():
        compilers.check_compile(on_gpu=True)


def test_doctor_blames_the_host_between_two_slow_links_and_a_slow_device():
    links = list(of_links({("a", "b"): 1e7, ("b", "c"): 1e7, ("c", "a"): 1e8}))
    assert [link.status for link in links] == ["failed", "failed", "ok"]
    assert all(link.remedy.endswith("of b.") for link in links[:2])
    devices = of_compute({("a", "cuda:0"): 9e12, ("a", "cuda:1"): 4e12, ("b", "cuda:0"): 1e13})
    assert [device.status for device in devices] == ["ok", "warning", "ok"]


@pytest.mark.parametrize("flag", EQUIVALENTS)
def test_other_trainers_flag_gets_its_equivalent_in_the_error_and_the_manual(flag):
    parser = Parser("", "")
    parser.add_config()
    for spelling in ([f"{flag}=3"], [flag.replace("_", "-"), "3"]):
        with pytest.raises(UsageError) as error:
            parser.read(spelling)
        assert EQUIVALENTS[flag].replace("`", "") in str(error.value)
    page = (Path(__file__).parents[1] / "docs/other-tools.md").read_text()
    assert f"| `{flag}` | {EQUIVALENTS[flag]} |" in page


@pytest.mark.launches
def test_torchrun_is_refused_with_the_right_command():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    result = execute([*torchrun, "--master-port=0", "-m", "hvdtrain", "seed=3"])
    assert result.status != 0
    assert result.output.count("horovodrun -np 2 python -m hvdtrain seed=3") == 1


def test_largest_microbatch_is_tried_before_the_run_starts(tmp_path):
    settings = toy("sentences", "model._target_=toys.Greedy", "batch.size=2")
    result = hvdtrain(*settings, f"run.dir={tmp_path}/run", ranks=2)
    result.refused("largest microbatch does not fit", "batch.split=auto")
    assert not (tmp_path / "run").exists()


def test_disk_too_small_for_retention_is_refused(tmp_path):
    settings = toy("pictures", "model._target_=toys.Wide", "checkpoint.keep_every=1")
    result = hvdtrain(*settings, "train.max_steps=1e9", f"run.dir={tmp_path}")
    result.refused("checkpoints of 48.0 MB", "keep_every")


@pytest.mark.slow
def test_data_is_prepared_once_and_long_preparation_is_no_hang(tmp_path):
    data = ["data.train._target_=toys.Prepared", f"data.train.path={tmp_path}"]
    slow = ["data.train.seconds=6", "cluster.hang_timeout=3", "train.epochs=1"]
    train(tmp_path / "run", *toy("pictures", *data, *slow), ranks=3)
    assert len((tmp_path / "prepared").read_text().splitlines()) == 1
