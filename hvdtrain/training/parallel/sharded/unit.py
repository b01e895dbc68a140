"""One of FSDP2's units, with our own collectives at its extension points."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.nn import Module, Parameter

from hvdtrain.activity import phase
from hvdtrain.checkpoint.shards import local, own_rows, row_width
from hvdtrain.distributed.requests import Request, Requests
from hvdtrain.distributed.shard_group import ShardGroup
from hvdtrain.errors import UsageError
from hvdtrain.training.building.initializing import adopt
from hvdtrain.training.layout import ShardingError
from hvdtrain.training.parallel import fixed_point
from hvdtrain.training.parallel.gradients import BackwardPass

WEIGHTS, GRADIENTS = "weights", "gradients"
OWN_BACKWARD = (
    "The task or a hook runs a backward pass of its own, with backward() or autograd.grad, which "
    "FSDP2 cannot follow. Set train.shard=optimizer."
)


@dataclass
class Passes:
    """What all of a model's units share. `backward` is None except in the engine's own."""

    group: ShardGroup
    requests: Requests
    exact: bool
    microbatches: int = 1
    loss_scale: float = 1.0
    backward: BackwardPass | None = None
    # On CPUs a collective is over when it returns, so all blocks' can use the same memory.
    buffer: Tensor | None = None


class Unit:
    """`slots` say where its parameters are, in FSDP2's order. The task's own unit has number -1.

    A rank's shards, each padded, travel as one flat tensor. `sums` is such a tensor for the step's
    gradients, of the parameters in `trained`.
    """

    def __init__(
        self,
        name: str,
        number: int,
        module: Any,
        slots: list[tuple[Module, str]],
        left_whole: set[Parameter],
        passes: Passes,
    ) -> None:
        self.name, self.number, self.module, self._slots = name, number, module, slots
        self._passes, self._group = passes, passes.group
        self._originals = self._in_modules()
        fully_shard(module, mesh=self._group.mesh, ignored_params=left_whole)
        module.set_custom_all_gather(_Collective(self._gather_weights, passes))
        module.set_custom_reduce_scatter(_Collective(self._sum_gradients, passes))
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        self.parameters = self._in_modules()
        self._widths = [row_width(p.shape, self._group.size) for p in self.parameters]
        # The whole tensors that FSDP2 puts in their places during a pass.
        self.gathered: list[Parameter] = []
        self._hooks = [module.register_forward_pre_hook(self.require_own_parameters, prepend=True)]
        self.begin()

    def connect(self) -> None:
        """Gather once, to meet the whole tensors. All ranks must call this."""
        self.module.unshard()
        self.gathered += self._in_modules()
        self.module.reshard()
        for index, sharded in enumerate(self.parameters):
            gathered, requires_grad = self.gathered[index], sharded.requires_grad
            adopt(gathered, self._originals[index])
            for hook in (self._originals[index]._post_accumulate_grad_hooks or {}).values():
                gathered.requires_grad_(True).register_post_accumulate_grad_hook(hook)
            on_gradient = functools.partial(self._on_gradient, index)
            for each, hook in ((gathered, on_gradient), (sharded, _drop_gradient)):
                self._hooks.append(
                    each.requires_grad_(True).register_post_accumulate_grad_hook(hook)
                )
            sharded.requires_grad_(requires_grad)

    def close(self) -> None:
        """The collector cannot see through hooks on tensors, and would never free the model."""
        for hook in self._hooks:
            hook.remove()

    @property
    def gathered_bytes(self) -> int:
        return (
            sum(self._widths) * self._group.size * self.parameters[0].itemsize
            if self._widths
            else 0
        )

    def require_own_parameters(self, *_: Any) -> None:
        """FSDP2 would put its own back without a word."""
        now = self._in_modules()
        known = (own for own in (self.parameters, self.gathered) if len(own) == len(now))
        if not any(all(map(operator.is_, now, own)) for own in known):
            raise ShardingError(
                f"Parameters of {self.name} have been replaced, as by functional_call or an "
                "assignment, which train.shard=weights cannot follow. Copy values into them, "
                "or set train.shard=optimizer."
            )

    def begin(self) -> None:
        self.trained = [n for n, parameter in enumerate(self.parameters) if parameter.requires_grad]
        self.used = [False] * len(self.parameters)
        self.sums: Tensor | None = None
        self.forget_pass()

    def forget_pass(self) -> None:
        self.pending: set[int] = set()
        for parameter in self.gathered:
            parameter.grad = None

    def total(self) -> Tensor:
        if self.sums is None:
            self.sums = self._zeros(1)
        return self.sums

    def gradients(self) -> dict[Parameter, Tensor]:
        """Return the parts of `sums`, with their padding."""
        parts = self.total().split([self._widths[index] for index in self.trained])
        return {
            self.parameters[index]: part for index, part in zip(self.trained, parts, strict=True)
        }

    def decode(self) -> None:
        """Turn an exact run's whole numbers into gradients."""
        if self._passes.exact and self.trained:
            self.sums = self.total().to(self._sum_dtype).mul_(1 / fixed_point.SCALE)

    def serve(self, kind: str) -> None:
        """Take part in another rank's collective: with the weights, or with no gradient."""
        if kind == WEIGHTS:
            part = self._packed()
            self._group.allgather(part.new_empty(len(part) * self._group.size), part)
        else:
            self._add(self._zeros(self._group.size))

    def changed_in_pass(self) -> list[Parameter]:
        """While gathered: return the parameters whose whole tensor no longer matches the shard."""
        changed = []
        for sharded, gathered in zip(self.parameters, self.gathered, strict=True):
            now = own_rows(gathered, self._group.place, self._group.size)
            if not torch.allclose(local(sharded), now, rtol=0, atol=0, equal_nan=True):
                changed.append(sharded)
        return changed

    @property
    def _sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.parameters[0].dtype, torch.float32)

    def _in_modules(self) -> list[Parameter]:
        return [getattr(module, key) for module, key in self._slots]

    def _zeros(self, parts: int) -> Tensor:
        length = parts * sum(self._widths[index] for index in self.trained)
        dtype = torch.int64 if self._passes.exact else self._sum_dtype
        return torch.zeros(length, dtype=dtype, device=self._group.device)

    def _packed(self) -> Tensor:
        pairs = zip(self.parameters, self._widths, strict=True)
        return torch.cat([padded(local(parameter).view(-1), width) for parameter, width in pairs])

    def _on_gradient(self, index: int, parameter: Parameter) -> None:
        if not self._passes.backward:
            raise ShardingError(OWN_BACKWARD)
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_dense()
            self.pending.add(index)
            self.used[index] = True

    def _gather_weights(
        self, output_tensor: Tensor, input_tensor: Tensor, async_op: bool = False, **_: Any
    ) -> Any:
        in_backward = torch._C._current_graph_task_id() != -1
        if in_backward and not self._passes.backward:
            raise ShardingError(OWN_BACKWARD)
        if not self.gathered and not _same_bytes(input_tensor, self._packed()):
            raise UsageError(
                f"FSDP2 of torch {torch.__version__} lays out {self.name} in a way that this "
                "hvdtrain does not know. Upgrade hvdtrain, or set train.shard=optimizer."
            )
        # Backward fetches a unit while it is still in the next.
        order = (1, -self.number - 1, 0) if in_backward else (0, self.number)
        with self._exchanging(f"gathering the weights of {self.name}"):
            self._passes.requests.ask(Request(WEIGHTS, self.number, order=order))
            return self._group.allgather(output_tensor, input_tensor, async_op)

    def _sum_gradients(self, input_tensor: Tensor, **_: Any) -> None:
        """Add to `sums`. What FSDP2 makes of its own output tensor is dropped."""
        passes, whole = self._passes, self._with_zeros_for_unused(input_tensor.to(self._sum_dtype))
        assert passes.backward
        if passes.backward.record_norm:
            passes.backward.squared_norms.append(whole.dot(whole).double())
        if passes.exact:
            rounded = torch.empty_like(whole, dtype=torch.int64)
            fault = fixed_point.to_fixed(whole, rounded, passes.microbatches, passes.loss_scale)
            passes.backward.overflowed.append(fault)
            whole = rounded
        with self._exchanging(f"summing the gradients of {self.name}"):
            passes.requests.ask(Request(GRADIENTS, self.number, order=(1, -self.number, 1)))
            self._add(whole)

    def _with_zeros_for_unused(self, gradients: Tensor) -> Tensor:
        """FSDP2 leaves out what has no gradient, and that may differ from rank to rank."""
        present, self.pending = sorted(self.pending), set()
        if present == self.trained:
            return gradients
        rows = gradients.view(self._group.size, -1)
        parts = dict(zip(present, rows.split([self._widths[n] for n in present], 1), strict=True))
        columns = [
            parts.get(n, rows.new_zeros(()).expand(len(rows), self._widths[n]))
            for n in self.trained
        ]
        return torch.cat(columns, 1).view(-1)

    def _add(self, whole: Tensor) -> None:
        part = self._group.reducescatter(whole)
        self.sums = part.clone() if self.sums is None else self.sums.add_(part)

    def _exchanging(self, what: str) -> phase:
        # On a GPU this runs on a stream of its own, whose time is not the step's.
        return phase(what, "exchange" if self._group.device.type == "cpu" else None)


class _Collective:
    """What FSDP2's `set_custom_all_gather` and `set_custom_reduce_scatter` take."""

    def __init__(self, run: Any, passes: Passes) -> None:
        self._run, self._passes = run, passes

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        length, buffer = math.prod(size) * dtype.itemsize, self._passes.buffer
        if buffer is None or len(buffer) < length:
            return torch.empty(size, dtype=dtype, device=device)
        return buffer[:length].view(dtype)

    def __call__(self, **arguments: Any) -> Any:
        return self._run(**arguments)


def padded(part: Tensor, width: int) -> Tensor:
    return part if len(part) == width else torch.cat([part, part.new_zeros(width - len(part))])


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    return first.view(torch.uint8).equal(second.view(torch.uint8))


def _drop_gradient(parameter: Parameter) -> None:
    parameter.grad = None
