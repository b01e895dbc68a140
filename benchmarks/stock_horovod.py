"""ResNet-20 trained as Horovod's documentation teaches. Prints the time of each step's end."""

import json
import sys
import time

import horovod.torch as hvd
import torch
from torch.utils.data import DataLoader, DistributedSampler

from hvdtrain.recipes.image import ImageFolder, ResNet


def main(root: str, steps: int) -> None:
    hvd.init()
    torch.set_num_threads(1)
    device = torch.device(f"cuda:{hvd.local_rank()}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    data = ImageFolder(f"{root}/train", augment=True)
    sampler = DistributedSampler(data, hvd.size(), hvd.rank())
    # DistributedOptimizer refuses channels-last gradients.
    model = ResNet(data.class_names(), 20).to(device, memory_format=torch.contiguous_format)
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * hvd.size(), 0.9, weight_decay=5e-4)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    times = []
    for _, batch in zip(range(steps), DataLoader(data, 32, sampler=sampler), strict=False):
        optimizer.zero_grad()
        loss, count = model.loss([part.to(device) for part in batch])
        (loss / count).backward()
        optimizer.step()
        loss.item()
        times.append(time.time())
    if hvd.rank() == 0:
        print("times", json.dumps(times))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
