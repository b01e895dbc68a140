"""Time a real allreduce: what the ranks do, and how their output is read."""

import json
import re
import time
from dataclasses import asdict, dataclass

from hvdtrain.config.schema import Config
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.launch.attempt import untagged
from hvdtrain.text import plural

AS_RANK = "--as-rank"
_BYTES = 24_000_000


@dataclass
class Timing:
    """`links` and `warnings` are NCCL's part of a job's first screen."""

    seconds: float
    ranks: int
    device: str
    links: list[str]
    warnings: list[str]

    @property
    def bandwidth(self) -> float:
        """The bytes a second that each rank of a ring sends: nccl-tests' bus bandwidth."""
        return _BYTES * 2 * (self.ranks - 1) / self.ranks / self.seconds

    def describe(self) -> str:
        where = f"{plural(self.ranks, 'rank')} ({self.device})"
        return f"{_BYTES / 1e6:g} MB on {where} in {self.seconds * 1000:,.1f} ms"


def measure(world: World, config: Config) -> None:
    """Run on every rank. Rank 0 prints a line for `read`."""
    import torch

    from hvdtrain.distributed.device import set_up_devices

    job_placement = set_up_devices(world, config)
    values, times = torch.ones(_BYTES // 4, device=job_placement.ranks[world.rank].device), []
    for _ in range(3):
        world.allgather(None)
        started = time.perf_counter()
        world.wait(world.allreduce_async(values, "doctor"))
        values[0].item()
        times.append(time.perf_counter() - started)
    with world.fail_together():
        if not (values == world.size**3).all():
            raise UsageError("The allreduce gave a wrong sum. Test this host's memory and GPUs.")
    if world.rank == 0:
        found = (values.device.type, job_placement.links, job_placement.link_warnings)
        print(f"allreduce {json.dumps(asdict(Timing(min(times), world.size, *found)))}", flush=True)


def read(stdout: str) -> Timing | None:
    found = re.search(r"(?m)^allreduce (\{.*\})$", untagged(stdout))
    return Timing(**json.loads(found[1])) if found else None
