"""All that a checkpoint holds, as live objects."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from hvdtrain.checkpoint.format import Snapshot, weights_sha256
from hvdtrain.checkpoint.replicas import broadcast_state, diverged_ranks, receive
from hvdtrain.config.schema import Config
from hvdtrain.data.transfer import map_tensors
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.modes import in_eval_mode, set_modes
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.hooks import Hooks, host_flags
from hvdtrain.training.optim.ema import Ema
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.precision import LossScale
from hvdtrain.training.progress import Progress
from hvdtrain.training.step import Stepper

log = logging.getLogger(__name__)


def checkpoint_bytes(task: Task, optimizer: ScheduledOptimizer, config: Config) -> int:
    tensors = (value for value in task.state_dict().values() if hasattr(value, "nbytes"))
    copies = 2 if config.train.ema_decay or config.sync.method == "local" else 1
    return copies * sum(tensor.nbytes for tensor in tensors) + optimizer.state_bytes()


@dataclass
class TrainingState:
    """`metadata` and `fingerprints` describe the data; `mixed_hardware` is true if ranks differ."""

    config: Config
    world: World
    task: Task
    stepper: Stepper
    progress: Progress
    metadata: dict[str, Any]
    fingerprints: dict[str, str]
    mixed_hardware: bool
    hooks: Hooks
    average: Ema | None

    def snapshot(self) -> Snapshot:
        scale, hooks = self.stepper.loss_scale, self.hooks.state_dict()
        state = {
            "config": self.config.to_dict(),
            "metadata": self.metadata,
            "fingerprints": self.fingerprints,
            "progress": self.progress.state_dict(),
            "optimizer": self.stepper.optimizer.state_dict(),
            "loss_scale": scale and asdict(scale),
            "average": self.average and self.average.weights,
            "sync": self.stepper.sync.state_dict(),
            "hooks": hooks,
            "hook_tensors_on_host": host_flags(hooks),
            # Hooks may have changed these.
            "frozen": [name for name, p in self.task.named_parameters() if not p.requires_grad],
            "in_eval_mode": in_eval_mode(self.task),
        }
        return Snapshot.of(self.task.state_dict(), state)

    def start(self, state: dict[str, Any] | None) -> None:
        """Take up a checkpoint's state, beyond the weights and the progress, and tell the hooks."""
        if state:
            self.hooks.load_state_dict(state["hooks"], state.get("hook_tensors_on_host", []))
        self.hooks.call("on_start", self.progress)
        if not state:
            return
        if state["hooks"] and state["config"]["model"] == self.config.model:
            for name, parameter in self.task.named_parameters():
                parameter.requires_grad_(name not in state["frozen"])
            set_modes(self.task, set(state["in_eval_mode"]))
        if self.average and state["average"]:
            self.average.load(receive(self.world, state["average"], into=self.average.weights))
        moments = self._onto_device(state["optimizer"]["parameters"])
        self.stepper.optimizer.load_state_dict({**state["optimizer"], "parameters": moments})
        self.stepper.sync.load_state_dict(self._onto_device(state["sync"]))
        if self.stepper.loss_scale and state["loss_scale"]:
            self.stepper.loss_scale = LossScale(**state["loss_scale"])

    def _onto_device(self, saved: Any) -> Any:
        """Receive a part of a `share_snapshot` where it will be used, and not in host memory."""
        device, arriving = self.stepper.device, []

        def place(item: torch.Tensor) -> torch.Tensor:
            if item.dim():
                item = torch.empty_like(item, device=device) if item.is_meta else item.to(device)
                arriving.append(item)
            return item

        placed = map_tensors(place, saved)
        broadcast_state(self.world, dict(enumerate(arriving)))
        return placed

    def weights_sha256(self) -> str:
        return weights_sha256(self.task.state_dict())

    def weight_norm(self) -> float:
        norms = torch._foreach_norm([parameter.detach() for parameter in self.task.parameters()])
        return torch.stack([norm.float() for norm in norms]).norm().item()

    @contextlib.contextmanager
    def for_evaluation(self) -> Iterator[Task]:
        # Ranks see different examples, so whatever evaluation does to buffers is undone.
        self.stepper.buffers.remember()
        with self.average.in_place_of_weights() if self.average else contextlib.nullcontext():
            yield self.task
        self.stepper.buffers.restore()

    def compare_replicas(self) -> None:
        ranks, names = diverged_ranks(self.world, self.task.state_dict())
        if not ranks:
            return
        fault = (
            f"At step {self.progress.step} the weights on {self.world.name(*ranks)} differ from "
            f"the other ranks' in {some(names, 4)}"
        )
        if not self.mixed_hardware or self.config.train.exact:
            raise SharedError(
                f"{fault}, so this step is not saved. Code that changes parameters outside the "
                "optimizer does that (keep such state in buffers), and so does faulty hardware."
            )
        log.warning(f"{fault}, as unlike hardware rounds differently. All now take rank 0's.")
        broadcast_state(self.world, self.task.state_dict())
