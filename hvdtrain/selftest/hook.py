"""The hook inside each of the selftest's jobs. It causes a fault, and tells what happened."""

import os
import signal
import time
from typing import Any

import torch

from hvdtrain.checkpoint.run_folder import ENVIRONMENT, SUMMARY, RunFolder
from hvdtrain.distributed.inventory import nvml
from hvdtrain.distributed.launcher import detect
from hvdtrain.files import to_json
from hvdtrain.hook import Hook, Run
from hvdtrain.selftest.jobs import FAULT_IS_DUE, FAULT_STEP, RESULT

_STEPS_TOLD, _WARM_UP_STEPS = 8, 3


class SelftestHook(Hook):
    """`fault` is kill or kernel, which strike the last rank, or wait, to await a signal.

    It prints what it saw, since rank 0's disk may be on another host than the selftest.
    """

    def __init__(self, fault: str | None = None) -> None:
        self._fault = fault
        self._steps: list[dict[str, Any]] = []

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        if len(self._steps) < _STEPS_TOLD:
            self._steps.append({key: metrics.get(key) for key in ("loss", "grad_norm", "skipped")})
        device = next(run.task.parameters()).device
        if device.type == "cuda" and run.step == _WARM_UP_STEPS:
            torch.cuda.reset_peak_memory_stats(device)  # cuDNN's search has tried large workspaces
        if self._fault and run.step == FAULT_STEP - 1 and run.folder:
            print(FAULT_IS_DUE, flush=True)
        if self._fault == "wait" and run.step >= FAULT_STEP - 1:
            time.sleep(1)
        if run.step != FAULT_STEP or detect().rank != detect().size - 1:
            return
        if self._fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self._fault == "kernel":
            torch.zeros(2, device=device)[torch.full((1,), 7, device=device)]

    def on_end(self, run: Run, summary: dict[str, Any]) -> None:
        if not run.folder:
            return
        folder = RunFolder(str(run.folder))
        written, environment = folder.read(SUMMARY), folder.read(ENVIRONMENT)
        gpus = {
            rank["gpu"]["uuid"]: rank["gpu"]["name"] for rank in environment["ranks"] if rank["gpu"]
        }
        timings = written.get("timing", {}).get("ranks", [])
        speed = written.get("speed", {})
        result = {
            **summary,
            "steps": self._steps,
            "checkpoint": written["checkpoint"],
            "speed": {**speed, "memory": torch.cuda.max_memory_allocated()} if gpus else speed,
            "idle_ranks": [n for n, rank in enumerate(timings) if not rank["microbatches"]],
            "gpus": sorted(gpus.values()),
            "device": next(run.task.parameters()).device.type,
            "cuda": _cuda_versions() if gpus else {},
        }
        print(RESULT + to_json(result), end="", flush=True)


def _cuda_versions() -> dict[str, Any]:
    found: dict[str, Any] = {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    if torch.version.cuda:
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    with nvml() as driver:
        found["driver"] = driver and driver.nvmlSystemGetDriverVersion()
    return {name: version for name, version in found.items() if version}
