"""Speed settings for MPI, Horovod and malloc. Whatever the user has set is kept."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator

from hvdtrain.distributed import network

RING_FROM_BYTES, RING_VARIABLE = 16384, "HVDTRAIN_RING_FROM_BYTES"
_TUNED = "OMPI_MCA_coll_tuned_"

# Open MPI's own choice suits powers of two: on 3 hosts one of them sends 2.5 times the data.
# By Open MPI's numbers, for allgatherv, allreduce and reduce_scatter: the algorithm for control
# messages (its own choice, or recursive doubling), and the ring for the rest.
_ALGORITHMS = {1: (0, 3), 2: (3, 4), 12: (0, 3)}
# For each collective, one rule for any world size, and in that two by message size.
_RULES = f"{len(_ALGORITHMS)}\n" + "".join(
    f"{collective}\n1\n1\n2\n0 {small} 0 0\n{RING_FROM_BYTES} {ring} 0 0\n"
    for collective, (small, ring) in _ALGORITHMS.items()
)

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4


def tune_horovod() -> None:
    # Fusion groups tensors by timing, so sums would be ordered differently from run to run.
    os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")
    # The watchdog finds stalls, and knows of debuggers. Horovod would warn over the prompt.
    if not any(name.startswith("HOROVOD_STALL_") for name in os.environ):
        os.environ["HOROVOD_STALL_CHECK_DISABLE"] = "1"


def allow_timeline() -> None:
    """Call this before Horovod starts, and only if needed: its writer's thread never sleeps."""
    os.environ.setdefault("HOROVOD_TIMELINE", "DYNAMIC")


def allow_exact_products() -> None:
    """Call this before the process's first matrix product on a GPU, when torch reads it."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def users_algorithms() -> dict[str, str]:
    """Return the variables by which the user has chosen MPI's collectives, before we add ours."""
    return {
        name: "a file" if name.endswith("_filename") else value  # which may lie anywhere
        for name, value in os.environ.items()
        if name in ("OMPI_MCA_coll", RING_VARIABLE) or name.startswith(_TUNED)
    }


@contextlib.contextmanager
def tuned_mpi(ranks: int) -> Iterator[None]:
    """Start MPI inside this block."""
    # Otherwise Horovod's background thread spins, and takes a third of the rank's core.
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    if _spans_hosts(ranks) and not os.path.exists("/dev/nvidiactl"):
        # A link's waits are long, and a thread that only yields still takes from backward's core.
        os.environ.setdefault("OMPI_MCA_threads_pthreads_yield_strategy", "nanosleep")
    # See install/patches/speed. Not under Gloo, whose collectives time out waiting for a rank.
    os.environ.setdefault("HVDTRAIN_WAKE_ON_WORK", "1")
    # MPI aborts a rank whose peer's socket is reset. The watchdog must first name that peer.
    os.environ.setdefault("OMPI_MCA_opal_abort_delay", "10")
    chosen = {"OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_btl_tcp_if_exclude"} & set(os.environ)
    if not chosen and (bridges := network.virtual_bridges()):
        # horovodrun names the interfaces that work, but mpirun and Slurm would try them all.
        os.environ["OMPI_MCA_btl_tcp_if_exclude"] = ",".join(["127.0.0.1/8", "sppp", *bridges])
    if ranks == 2:
        # Both directions share one socket. Sent whole, a message holds back the reply that lets
        # the other rank start, and the two take turns; sent in pieces, it does not.
        os.environ.setdefault("OMPI_MCA_btl_tcp_flags", "send,inplace")
    if any(name.startswith(_TUNED) for name in os.environ):
        yield
        return
    with tempfile.NamedTemporaryFile("w", prefix="hvdtrain-", suffix=".rules") as rules:
        rules.write(_RULES)
        rules.flush()
        # Between hosts, a patched Horovod then has a ring of its own.
        os.environ.setdefault(RING_VARIABLE, str(RING_FROM_BYTES))
        os.environ.setdefault("OMPI_MCA_coll", "^han")
        os.environ["OMPI_MCA_coll_tuned_use_dynamic_rules"] = "1"
        os.environ["OMPI_MCA_coll_tuned_dynamic_rules_filename"] = rules.name
        yield


def _spans_hosts(ranks: int) -> bool:
    here = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    return int(here) < ranks if here else os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1"


def keep_freed_memory() -> None:
    """Tell glibc to reuse freed tensors' pages, which it would return and fault in every step."""
    _tune_malloc({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_TOP_PAD: 2**24})


def keep_some_freed_memory() -> None:
    """For a loader worker: reuse the last examples' pages, but give back what a large one took."""
    _tune_malloc({_M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26})


def return_freed_memory() -> None:
    """Tell glibc to give each tensor pages of its own. Its heap would undo what sharding saves."""
    sizes = dict.fromkeys((_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD, _M_TOP_PAD), 2**17)
    _tune_malloc({_M_MMAP_MAX: 2**16, **sizes})


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _tune_malloc(settings: dict[int, int]) -> None:
    if any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ):
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, value in settings.items():
            mallopt(setting, value)
