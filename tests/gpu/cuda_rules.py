"""Statements about CUDA that the stand-in relies on. Prints those that this device contradicts."""

import sys
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

GPU = "cuda"
x, host = torch.randn(4, 3, device=GPU), torch.randn(4, 3)
index, mask, pinned = torch.tensor([0, 1], device=GPU), x > 0, host.pin_memory()
lstm = nn.LSTM(3, 3).to(GPU)


def leaf():
    return x.clone().requires_grad_()


def deterministically(work):
    torch.use_deterministic_algorithms(True)
    try:
        work()
    finally:
        torch.use_deterministic_algorithms(False)


def in_bf16(work):
    with torch.autocast(GPU, torch.bfloat16):
        return work()


def fused_step_with_another_layout():
    weight = nn.Parameter(x.clone())
    weight.grad = torch.zeros(3, 4, device=GPU).T
    torch.optim.Adam([weight], fused=True).step()


REFUSED = {
    "adding a host tensor": lambda: x + host,
    "a product with one": lambda: x @ host.T,
    "joining one": lambda: torch.cat([x, host]),
    "a host mask": lambda: x.masked_fill(host > 0, 0),
    "host indices for index_select": lambda: x.index_select(0, index.cpu()),
    "device indices for a host tensor": lambda: host[index],
    "host labels": lambda: functional.cross_entropy(x, torch.zeros(4).long()),
    "a layer that was not moved": lambda: nn.Linear(3, 3)(x),
    "a host state for an LSTM": lambda: lstm(x[:, None], (torch.zeros(1, 1, 3),) * 2),
    "a list with a host tensor": lambda: torch._foreach_add_([x.clone()], [host]),
    "numpy": lambda: np.asarray(x),
    "a host generator": lambda: torch.randn(3, device=GPU, generator=torch.Generator()),
    "lengths on the device": lambda: pack_padded_sequence(x[:, :2, None], index.flip(0) + 1),
    "pinning a device tensor": lambda: x.pin_memory(),
    "pinning an expanded tensor": lambda: host[:1].expand(4, 3).pin_memory(),
    "a product of integers": lambda: x.long() @ x.long().T,
    "BCELoss under autocast": lambda: in_bf16(lambda: nn.BCELoss()(x.sigmoid(), x.sigmoid())),
    "a kernel that is not deterministic": lambda: deterministically(
        lambda: functional.adaptive_avg_pool2d(leaf()[None], 2).sum().backward()
    ),
    "backward of an LSTM in eval mode": lambda: lstm.eval()(x[:, None])[0].sum().backward(),
    "a fused step with two layouts": fused_step_with_another_layout,
}
WAITING = {
    "item": lambda: x.sum().item(),
    "tolist": lambda: x.tolist(),
    "cpu": lambda: x.cpu(),
    "bool": lambda: bool(x.sum()),
    "nonzero": lambda: x.nonzero(),
    "a boolean index": lambda: x[mask],
    "a list as an index": lambda: x[[0, 1]],
    "a blocking copy to the device": lambda: host.to(GPU),
    "a tensor from numbers": lambda: torch.tensor([1.0], device=GPU),
    "assigning a number to an element": lambda: x.clone().__setitem__((0, 0), 1.0),
    "equal": lambda: torch.equal(x, x.clone()),
}
NOT_WAITING = {
    "adding a host scalar": lambda: x + torch.tensor(2.0),
    "a device index": lambda: x[index],
    "assigning a number through a mask": lambda: x.clone().__setitem__(mask, 0.0),
    "fill_": lambda: x.clone()[0, 0].fill_(1),
    "a copy from pinned memory": lambda: pinned.to(GPU, non_blocking=True),
    "where": lambda: torch.where(mask, x, 0),
    "dropout and its backward": lambda: functional.dropout(leaf()).sum().backward(),
}
TYPES = {
    "a product in bf16": (lambda: x @ x.T, torch.bfloat16),
    "softmax in fp32": (lambda: (x @ x.T).softmax(1), torch.float32),
}


def is_refused(work):
    try:
        work()
    except (RuntimeError, TypeError):
        return True
    return False


def waits(work):
    if standin := sys.modules.get("standin.device"):
        standin.waits.clear()
        work()
        return bool(standin.waits)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in seen)


wrong = [f"not refused: {name}" for name, work in REFUSED.items() if not is_refused(work)]
wrong += [f"no wait: {name}" for name, work in WAITING.items() if not waits(work)]
wrong += [f"a wait: {name}" for name, work in NOT_WAITING.items() if waits(work)]
wrong += [f"not {name}" for name, (work, dtype) in TYPES.items() if in_bf16(work).dtype != dtype]
print(*wrong, "done", sep="\n")
