"""Under train.shard=optimizer, gather a gradient when a hook on any rank asks for it."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from hvdtrain.checkpoint.shards import Split, in_memory_order
from hvdtrain.distributed.requests import Request, Requests
from hvdtrain.distributed.world import World
from hvdtrain.training.parallel.sharded.whole import WholeGradients


class HookGradients:
    """One serves all phases. Where several train a parameter, its gradient is the last one's."""

    def __init__(self, world: World) -> None:
        self._world, self._requests = world, Requests(world, self._serve, on_host=False)
        self._numbers: dict[Parameter, int] = {}
        self._slices: list[list[tuple[Split, Parameter]]] = []

    def add(self, parameter: Parameter, split: Split, piece: Parameter) -> None:
        if parameter not in self._numbers:
            self._numbers[parameter] = len(self._slices)
            self._slices.append([])
        self._slices[self._numbers[parameter]].insert(0, (split, piece))

    def as_if_whole(self) -> AbstractContextManager[Any]:
        return WholeGradients(self._numbers, self._whole_gradient)

    def close(self) -> None:
        self._requests.close()

    def _whole_gradient(self, parameter: Parameter, site: str) -> Tensor | None:
        if all(piece.grad is None for _, piece in self._slices[self._numbers[parameter]]):
            return None
        self._requests.ask(request := Request("gradient", self._numbers[parameter], site))
        return self._serve(request)

    def _serve(self, request: Request) -> Tensor:
        found = ((split, piece.grad) for split, piece in self._slices[request.number])
        split, part = next((split, part) for split, part in found if part is not None)
        whole = split.empty(part.dtype, part.device)
        self._world.wait(self._world.allgather_async(in_memory_order(whole), part, "gradient"))
        return whole
