"""Run on each rank: sum and reduce-scatter tensors of awkward lengths, and print "right"."""

import itertools

import torch

from hvdtrain.distributed.horovod_world import MpiWorld
from hvdtrain.distributed.launcher import detect

torch.set_num_threads(1)
world = MpiWorld(detect())
world.connect()
share = world.size * (world.size + 1) // 2
# Under one piece, exactly one piece a rank, one element more, and several windows and slabs.
LENGTHS = (8193, 16128 * world.size, 16128 * world.size + 1, 3_500_003)
for dtype, length in itertools.product((torch.float16, torch.float32, torch.int64), LENGTHS):
    pattern = (torch.arange(length) % 89).to(dtype)
    own = pattern * (world.rank + 1)
    world.wait(world.allreduce_async(own, f"{dtype}.{length}"))
    assert torch.equal(own, pattern * share), (dtype, length)
    pattern = pattern[: length - length % world.size]
    own = pattern * (world.rank + 1)
    world.wait(world.reducescatter_async(own, f"shares.{dtype}.{length}"))
    mine = [each.view(world.size, -1)[world.rank] for each in (own, pattern * share)]
    assert torch.equal(*mine), (dtype, length)

# Floats round by the order of their additions, which must be one on all ranks and every time.
noise = torch.randn(LENGTHS[-1], generator=torch.Generator().manual_seed(world.rank))
digests = []
for _ in range(3):
    world.wait(world.allreduce_async(summed := noise.clone(), "noise"))
    digests += world.allgather(summed.view(torch.int32).sum().item())
assert len(set(digests)) == 1
print("right", flush=True)
world.close()
