"""A task under FSDP2: its units, and the ways into it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.conv import _ConvNd

from hvdtrain.activity import activity
from hvdtrain.checkpoint.shards import is_dtensor, local, own_rows, row_width
from hvdtrain.config.schema import TrainConfig
from hvdtrain.distributed.requests import Request, Requests
from hvdtrain.distributed.shard_group import ShardGroup
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.building.initializing import adopt, children_first
from hvdtrain.training.building.pretrained import Pretrained
from hvdtrain.training.layout import ShardingError
from hvdtrain.training.loading import move_buffers
from hvdtrain.training.parallel.sharded.blocks import shardable
from hvdtrain.training.parallel.sharded.entries import Entry, Strays
from hvdtrain.training.parallel.sharded.graph import Boundary, copied, graph_nodes, recasting
from hvdtrain.training.parallel.sharded.unit import GRADIENTS, WEIGHTS, Passes, Unit, padded
from hvdtrain.training.parallel.sharded.whole import WholeTensors
from hvdtrain.training.strides import channels_last_format, dense_strides

_PARAMETER, _GRADIENT = "parameter", "gradient"


class _Root(Module):
    """FSDP2's hooks are on `forward`, and a task is entered by `loss` and other methods."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class ShardedModel:
    """`add` each unit, children first, and then `finish`. The task is then used as ever."""

    def __init__(self, task: Task, group: ShardGroup, train: TrainConfig) -> None:
        self.task, self.group, self._autocasts = task, group, train.precision in ("bf16", "fp16")
        self._requests = Requests(group.world, self._serve, on_host=group.copies > 1)
        self.passes = Passes(group, self._requests, train.exact)
        self.units: list[Unit] = []
        self.parameters: list[Parameter] = []
        self.numbers: dict[Tensor, int] = {}
        self.replaced: dict[Parameter, Parameter] = {}
        # Of those that were channels-last, or otherwise not contiguous.
        self.strides: dict[Parameter, tuple[int, ...]] = {}
        # After a step: this rank's part of each gradient.
        self.gradients: dict[Parameter, Tensor] = {}
        self._boundaries: list[Boundary] = []
        self._left_whole: set[Parameter] = set()
        self._gathered: dict[Tensor, Parameter] = {}
        # Nodes that a gradient reaches only if a shard itself was used.
        self._guards: list[Any] = []
        self._root: Any = _Root(task)
        self._whole = WholeTensors(self, self._whole_gradient)
        self.depth, self.backward_follows, self.rehearsing = 0, False, False

    def add(self, name: str, module: Module, pretrained: Pretrained) -> None:
        slots = {
            parameter: (owner, key)
            for _, owner in reversed(list(children_first(module)))
            for key, parameter in reversed(list(owner.named_parameters(recurse=False)))
        }
        ordered = (p for _, m in children_first(module) for p in m.parameters(recurse=False))
        own = [p for p in dict.fromkeys(ordered) if not is_dtensor(p) and p not in self._left_whole]
        originals, strides = shardable(own), {}
        for parameter in set(own) - set(originals):
            pretrained.fill([parameter])
            parameter.data = parameter.data.to(self.group.device)
            self._left_whole.add(parameter)
        for parameter in originals:
            _keep_kernels(parameter, slots[parameter][0])
            self._take_rows(parameter, pretrained)
            if not parameter.is_contiguous():
                strides[parameter] = dense_strides(parameter)
                parameter.data = parameter.detach().contiguous()  # FSDP2 takes nothing else
        if is_block := module is not self._root:
            self._boundaries.append(Boundary(module, name, self.passes.exact))
        number, where = len(self.units) if is_block else -1, [slots[p] for p in originals]
        module.register_forward_hook(lambda *_: self._check_unchanged(number))
        self.units.append(unit := Unit(name, number, module, where, self._left_whole, self.passes))
        if is_block:
            self._boundaries[-1].close(unit.gathered)
        for old, new in zip(originals, unit.parameters, strict=True):
            self._replace(old, new)
            self.strides |= {new: strides[old]} if old in strides else {}

    def finish(self, pretrained: Pretrained) -> None:
        self.add("the task's other layers", self._root, pretrained)
        move_buffers(self.task, self.group.device)

    def connect(self) -> None:
        """All ranks must call this."""
        for unit in self.units:
            unit.require_own_parameters()
        self.depth += 1
        self._root(lambda: None)  # FSDP2 takes the first module that runs for the root
        self.abandon_pass()
        self.depth -= 1
        for unit in self.units:
            unit.connect()
            self._gathered |= zip(unit.gathered, unit.parameters, strict=True)
        if self.group.device.type == "cpu":
            self._spare_host_memory()
        self.group.hide()
        for module in self.task.modules():
            # transformers' `generate` would add a collective of its own for each token.
            vars(module).pop("_is_fsdp_managed_module", None)
        self._wrap_entries()

    def close(self) -> None:
        for unit in self.units:
            unit.close()
        self._guards.clear()
        self._requests.close()
        self.group.close()

    def settle(self) -> None:
        self._requests.settle()

    def as_if_whole(self) -> WholeTensors:
        return self._whole

    def gather(self, parameter: Parameter, site: str) -> tuple[Tensor, bool]:
        on_all_ranks = self._requests.ask(Request(_PARAMETER, self.numbers[parameter], site))
        return self._allgather(parameter, local(parameter)), on_all_ranks

    def write(self, parameter: Parameter, whole: Tensor, on_all_ranks: bool) -> None:
        own = local(parameter).view(-1)
        new = self.own_part(whole)
        if not on_all_ranks and not torch.allclose(own, new, rtol=0, atol=0, equal_nan=True):
            raise ShardingError(
                f"{self.name(parameter)} is changed on some ranks only, so its shards no longer "
                "fit together. Change weights on every rank alike."
            )
        own.copy_(new)

    def own_part(self, whole: Tensor) -> Tensor:
        return own_rows(whole, self.group.place, self.group.size).reshape(-1)

    def in_passes(self, parameter: Parameter) -> Tensor:
        return next((g for g, sharded in self._gathered.items() if sharded is parameter), parameter)

    def name(self, parameter: Tensor) -> str:
        return next(name for name, each in self.task.named_parameters() if each is parameter)

    def abandon_pass(self) -> None:
        """Release all that is gathered, wherever a pass has got to."""
        self._root.reset_iter_state()
        for unit in self.units:
            if unit.pending:
                unit.forget_pass()
        for boundary in self._boundaries:
            boundary.calls.clear()

    def begin_backward(self, loss: Tensor) -> None:
        nodes = graph_nodes(loss)
        for boundary in self._boundaries:
            boundary.watch(nodes)

    def end_backward(self) -> None:
        late = [unit.name for unit in self.units if unit.pending]
        self.abandon_pass()
        if late:
            raise ShardingError(
                f"Gradients for {some(late, 3)} came after FSDP2 had finished with their layer. "
                "Let that layer's forward return all that the loss uses, or name a layer that "
                "contains it in train.shard_units."
            )

    def _spare_host_memory(self) -> None:
        """New pages cost more than the collective that fills them. Prefetching hides nothing."""
        blocks = self.units[:-1]
        for unit in blocks:
            unit.module.set_modules_to_backward_prefetch([unit.module])  # which is gathered already
        self._root.set_modules_to_backward_prefetch([self._root])
        size = max((unit.gathered_bytes for unit in blocks), default=0)
        self.passes.buffer = torch.empty(size, dtype=torch.uint8)

    def _take_rows(self, parameter: Parameter, pretrained: Pretrained) -> None:
        """Read only this rank's rows of a pretrained tensor. The rest takes no memory."""
        if (source := pretrained.in_file(parameter)) is not None:
            pretrained.forget(parameter)
            parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype)
            where = self.group.place, self.group.size
            own_rows(parameter, *where).copy_(own_rows(source, *where))

    def _replace(self, old: Parameter, new: Parameter) -> None:
        self.numbers[new], self.replaced[old] = len(self.parameters), new
        self.parameters.append(new)
        adopt(new, old)
        old.data = torch.empty(0, dtype=old.dtype)
        if new.requires_grad:
            self._guards.append(torch.autograd.graph.get_gradient_edge(new).node)
            self._guards[-1].register_prehook(lambda _: self.refuse_outside(new))

    def refuse_outside(self, parameter: Tensor) -> NoReturn:
        parameter = self.replaced.get(parameter, parameter)  # type: ignore[call-overload]
        unit = next(u for u in self.units if any(p is parameter for p in u.parameters))
        raise ShardingError(
            f"The task uses a weight of {unit.name} outside that layer's forward, or through a "
            "reference that its constructor kept. With train.shard=weights, the full weight exists "
            "only during that forward. Call the layer itself, name other layers in "
            "train.shard_units, or set train.shard=optimizer."
        )

    def _check_unchanged(self, number: int) -> None:
        unit = self.units[number]
        if self.rehearsing and unit.gathered and unit.changed_in_pass():
            raise ShardingError(
                f"The forward pass changes weights of {unit.name}, but with train.shard=weights it "
                "has only a temporary copy, so the change would be lost. Change them in a hook's "
                "on_step."
            )

    def _wrap_entries(self) -> None:
        """A hook may call any layer, and those outside the blocks need the task's own unit."""
        task, blocks = self.task, {m for unit in self.units[:-1] for m in unit.module.modules()}
        methods = ("loss", "statistics", "predict", "reference_rows")
        entries: list[tuple[Module, str]] = [(task, m) for m in methods if hasattr(task, m)]
        entries += [(module, "forward") for module in task.modules() if module not in blocks]
        entries += [(unit.module, "_call_impl") for unit in self.units[:-1]]
        for module, method in entries:
            vars(module)[method] = Entry(self._enter, getattr(module, method))
        for method in ("scores", "reports"):
            vars(task)[method] = Entry(self._with_whole, getattr(task, method))

    def _with_whole(self, call: Callable[[], Any]) -> Any:
        with self._whole:
            return call()

    def _enter(self, call: Callable[[], Any]) -> Any:
        if self.depth or self.passes.backward:
            return call()
        self.depth, keeps_graph = 1, False
        try:
            with self._watching():
                result = self._root(call)
            if not self.backward_follows:
                result = copied(result, self.units[-1].gathered, ())
            keeps_graph = self.backward_follows
            return result
        finally:
            if not keeps_graph:
                self.abandon_pass()
            self.depth = 0

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Before step 1, the memory probe runs backward too.
            if self.rehearsing or (self.backward_follows and not activity.step):
                stack.enter_context(Strays(self._is_shard, self.refuse_outside))
            if self.backward_follows and self._autocasts:
                stack.enter_context(recasting(self._gathered))
            yield

    def _is_shard(self, tensor: Tensor) -> bool:
        return tensor in self.numbers or tensor in self.replaced

    def _whole_gradient(self, parameter: Parameter, site: str) -> Tensor | None:
        if parameter not in self.gradients:
            return None
        self._requests.ask(Request(_GRADIENT, self.numbers[parameter], site))
        return self._allgather(parameter, self.gradients[parameter]).to(parameter.dtype)

    def _allgather(self, like: Tensor, part: Tensor) -> Tensor:
        part = padded(part.view(-1), row_width(like.shape, self.group.size))
        self.group.allgather(whole := part.new_empty(len(part) * self.group.size), part)
        return whole[: like.numel()].view(like.shape)

    @torch.no_grad()
    def _serve(self, request: Request) -> None:
        # This may be on any of FSDP2's streams, or on none of them.
        self.group.finish()
        self.depth += 1
        if request.kind in (WEIGHTS, GRADIENTS):
            self.units[request.number].serve(request.kind)
        else:
            parameter = self.parameters[request.number]
            part = local(parameter) if request.kind == _PARAMETER else self.gradients[parameter]
            self._allgather(parameter, part)
        self.depth -= 1
        self.group.finish()


def _keep_kernels(parameter: Parameter, owner: Module) -> None:
    """FSDP2 drops a weight's channels-last format, so give it to the convolution's input."""
    if not isinstance(owner, _ConvNd) or not (layout := channels_last_format(parameter)):
        return
    axes = parameter.dim()

    def convert(module: Module, inputs: Any) -> Any:
        if inputs and inputs[0].dim() == axes:
            # Unlike `contiguous`, `to` also changes the strides of an axis of length 1.
            return inputs[0].to(memory_format=layout), *inputs[1:]
        return None

    owner.register_forward_pre_hook(convert)
