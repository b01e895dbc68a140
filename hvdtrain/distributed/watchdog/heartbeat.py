"""What ranks tell rank 0 about themselves, and what it concludes. Pure logic."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hvdtrain.errors import MAY_PASS
from hvdtrain.text import clipped, name_ranks

DEATH_ADVICE = (
    "It was killed or it crashed: look for the out-of-memory killer or a segfault in dmesg there."
)


@dataclass
class Heartbeat:
    """A rank's state. `idle` is the seconds since its last progress. `held`: in a debugger."""

    step: int = 0
    phase: str = "start-up"
    idle: float = 0.0
    long_running: bool = True
    waiting: bool = False
    examples: str = ""
    stack: str = ""
    gpu_busy: bool = False
    nccl_warnings: list[str] = field(default_factory=list)
    stop_requested: bool = False
    held: bool = False

    @property
    def place(self) -> str:
        parts = [f"at step {self.step}"] * bool(self.step) + [f"in {self.phase}"] * bool(self.phase)
        return ", ".join(parts)


@dataclass
class Failure:
    """`kind` is error, transient, stuck, silent or died. `cause` is what a repeat would share."""

    kind: str
    rank: int
    host: str
    step: int
    phase: str
    cause: str
    report: str
    exit_status: int = 1


@dataclass(frozen=True)
class Limits:
    hang: float
    long_work: float

    def silence(self, held: bool) -> float:
        """How long a rank may be unheard. A command in a debugger may hold the GIL for long."""
        return max(self.hang, self.long_work) if held else self.hang


def failed(
    rank: int, hosts: list[str], heartbeat: Heartbeat, detail: str, exit_status: int
) -> Failure:
    headline = f"{_name([rank], hosts)} failed {heartbeat.place}."
    detail, kind = clipped(detail), "transient" if detail.endswith(MAY_PASS) else "error"
    cause = next((line for line in reversed(detail.splitlines()) if line[:1].strip()), detail)
    return _failure(kind, rank, hosts, heartbeat, cause, [headline, detail], exit_status)


def died(rank: int, hosts: list[str], heartbeat: Heartbeat) -> Failure:
    headline = (
        f"{_name([rank], hosts)} died without reporting an error; it was last seen "
        f"{heartbeat.place}. {DEATH_ADVICE}"
    )
    return _failure("died", rank, hosts, heartbeat, "died", [headline])


def silent(ranks: list[int], hosts: list[str], heartbeat: Heartbeat, seconds: float) -> Failure:
    whole = {hosts[r] for r in ranks}.isdisjoint(h for r, h in enumerate(hosts) if r not in ranks)
    reason = (
        "The host is down, cut off or frozen"
        if whole
        else "The process is stopped, or stuck in native code that holds the GIL"
    )
    headline = (
        f"{_name(ranks, hosts)} went silent {seconds:.0f} s ago, last seen {heartbeat.place}. "
        f"{reason}."
    )
    return _failure("silent", ranks[0], hosts, heartbeat, "silent", [headline])


def verdict(
    heartbeats: list[Heartbeat], unheard: list[float], hosts: list[str], limits: Limits
) -> Failure | None:
    """Return why the job cannot go on, given each rank's last heartbeat and its age."""
    unheard = [
        0.0 if heartbeat.held and seconds <= limits.silence(held=True) else seconds
        for heartbeat, seconds in zip(heartbeats, unheard, strict=True)
    ]
    if max(unheard) > limits.hang:
        # Ranks of a lost host were last heard a moment apart.
        ranks = [r for r, seconds in enumerate(unheard) if seconds > max(limits.hang - 2, 1.5)]
        ranks = ranks or [unheard.index(max(unheard))]
        return silent(ranks, hosts, heartbeats[ranks[0]], max(unheard))
    if any(heartbeat.held for heartbeat in heartbeats):
        return None
    stuck = [
        rank
        for rank, heartbeat in enumerate(heartbeats)
        if not heartbeat.waiting
        and heartbeat.idle > (limits.long_work if heartbeat.long_running else limits.hang)
    ]
    if stuck:
        heartbeat = heartbeats[stuck[0]]
        key = "long_work_timeout" if heartbeat.long_running else "hang_timeout"
        others = ", and holds the others up" if len(stuck) < len(heartbeats) else ""
        headline = (
            f"{_name(stuck[:1], hosts)} is stuck {heartbeat.place}{others}: no progress for "
            f"{heartbeat.idle:.0f} s. If it is only slow, raise cluster.{key}."
        )
        also = [f"Also stuck: {name_ranks(stuck[1:], hosts)}."] if stuck[1:] else []
        lines = [headline, *also, f"Its stack:\n{heartbeat.stack}"]
        return _failure("stuck", stuck[0], hosts, heartbeat, heartbeat.stack[-200:], lines)
    if all(heartbeat.waiting and heartbeat.idle > limits.hang for heartbeat in heartbeats):
        if busy := [rank for rank, heartbeat in enumerate(heartbeats) if heartbeat.gpu_busy]:
            heartbeat = heartbeats[busy[0]]
            headline = (
                f"{_name(busy, hosts)} had GPU work that did not finish in {limits.hang:g} s "
                f"(cluster.hang_timeout), {heartbeat.place}. A kernel hangs, or the GPU has "
                "failed: see nvidia-smi there, and look for Xid in dmesg."
            )
            return _failure("stuck", busy[0], hosts, heartbeat, "GPU", [headline])
        places: dict[str, list[int]] = {}
        for rank, heartbeat in enumerate(heartbeats):
            places.setdefault(heartbeat.place, []).append(rank)
        rank = min(places.values(), key=len)[0]
        lines = [
            f"Every rank has waited for the others for {limits.hang:g} s (cluster.hang_timeout), "
            "so a network link or a GPU has stalled. Run hvdtrain doctor.",
            *(f"  {name_ranks(ranks, hosts)}: {place}" for place, ranks in places.items()),
            f"The stack of rank {rank}:\n{heartbeats[rank].stack}",
        ]
        return _failure("stuck", rank, hosts, heartbeats[rank], "all wait", lines)
    return None


def with_gpu_facts(
    failure: Failure, heartbeats: Mapping[int, Heartbeat], hosts: list[str]
) -> Failure:
    """Add to a report whose GPU has not finished, and what NCCL has warned of."""
    busy = [
        rank
        for rank, heartbeat in heartbeats.items()
        if heartbeat.gpu_busy and failure.cause != "GPU"
    ]
    lines = [f"The GPU had not finished its work on {name_ranks(busy, hosts)}."] if busy else []
    # The failed rank's come first, since the others' are often their echo.
    warnings = [
        f"Rank {rank}: {line}"
        for rank in sorted(heartbeats, key=lambda rank: rank != failure.rank)
        for line in heartbeats[rank].nccl_warnings
    ]
    return replace(failure, report="\n".join([failure.report, *lines, *warnings[:8]]))


def _name(ranks: list[int], hosts: list[str]) -> str:
    return "R" + name_ranks(ranks, hosts)[1:]


def _failure(
    kind: str,
    rank: int,
    hosts: list[str],
    heartbeat: Heartbeat,
    cause: str,
    lines: list[str],
    exit_status: int = 1,
) -> Failure:
    if heartbeat.examples:
        lines = [lines[0], f"Examples in hand: {heartbeat.examples}", *lines[1:]]
    report = "\n".join(lines).rstrip()
    return Failure(
        kind, rank, hosts[rank], heartbeat.step, heartbeat.phase, cause, report, exit_status
    )
