"""Keep autograd's graph round a unit both small and true to the unsharded one."""

import bisect
import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Module, Parameter
from torch.utils._pytree import tree_leaves, tree_map_only

from hvdtrain.activity import phase


class Boundary:
    """Hooks on both sides of FSDP2's. Make this before `fully_shard`, and call `close` after.

    FSDP2 passes a unit's inputs through a node of its own, to learn when its backward pass is over.
    That regroups the sum for a tensor which several units use, and so changes its last bits. With
    `exact`, the unit gets the original inputs, and that node hangs on the outputs with no gradient.
    """

    def __init__(self, module: Module, name: str, exact: bool) -> None:
        self._module, self._name, self._exact = module, name, exact
        self._given: Any = None
        self._watched: list[Tensor] = []
        # The numbers of the nodes that each call in this pass has added to the graph.
        self.calls: list[range] = []
        module.register_forward_pre_hook(self._after_gathering, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._before_releasing)

    def close(self, weights: Sequence[Tensor]) -> None:
        """`weights` are the unit's whole tensors."""
        self._weights = weights
        self._module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)

    def watch(self, nodes: Sequence[Node]) -> None:
        """Gather before backward enters a call. `nodes` are all that it will run, oldest first.

        FSDP2 waits for the outputs, which a loss that the unit has left in an attribute goes round.
        """
        state = self._module._get_fsdp_state()  # type: ignore[operator]
        for call in self.calls:
            end = bisect.bisect_left(nodes, call.stop, key=_number)
            if end and _number(nodes[end - 1]) in call:
                nodes[end - 1].register_prehook(lambda _: state._pre_backward(None))

    def _before(self, module: Module, args: Any, kwargs: Any) -> None:
        self._given = args, kwargs
        self._waiting = phase(f"gathering the weights of {self._name}", "exchange")
        self._waiting.__enter__()

    def _after_gathering(self, module: Module, args: Any, kwargs: Any) -> Any:
        self._waiting.__exit__(None)
        given, self._given = self._given, None
        self._first_node = torch.autograd._get_sequence_nr()
        if not self._exact:
            return None
        known = set(map(id, tree_leaves(given)))
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        self._watched = [tensor for tensor in tensors if id(tensor) not in known]
        return given if self._watched else None

    def _before_releasing(self, module: Module, args: Any, output: Any) -> Any:
        watched, self._watched = self._watched, []
        if not self._exact:
            torch.clear_autocast_cache()  # or it would come to hold the whole model in 16 bits
        self.calls.append(range(self._first_node, torch.autograd._get_sequence_nr()))
        return copied(output, self._weights, watched, for_backward=True)


def graph_nodes(loss: Tensor) -> list[Node]:
    """Return the nodes that the backward pass of `loss` runs, oldest first."""
    found, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return sorted(found, key=_number)


def _number(node: Node) -> int:
    return node._sequence_nr()


def copied(
    output: Any, weights: Sequence[Tensor], watched: Sequence[Tensor], for_backward: bool = False
) -> Any:
    """Copy the outputs that are views of a unit's weights, which are about to be freed.

    `for_backward`, also copy those that have a gradient. FSDP2 gathers when that reaches them, so
    they must be the unit's last operations, and must not be views that a caller changes in place.
    """
    freed = {weight.untyped_storage().data_ptr() for weight in weights}

    def is_copied(each: Any) -> bool:
        if type(each) not in (Tensor, Parameter) or each.layout != torch.strided:
            return False
        return (for_backward and each.requires_grad) or each.untyped_storage().data_ptr() in freed

    if not any(map(is_copied, tree_leaves(output))):
        return output
    return tree_map_only(is_copied, lambda each: _Copy.apply(each, *watched), output)


class _Copy(torch.autograd.Function):
    """Returns its first argument's values. The others only wait for its backward pass."""

    @staticmethod
    def forward(context: Any, values: Tensor, *others: Tensor) -> Tensor:
        context.others = len(others)
        context.set_materialize_grads(False)
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return gradient, *[None] * context.others


@contextlib.contextmanager
def recasting(weights: Container[Tensor]) -> Iterator[None]:
    """Cast weights again in backward. autograd would keep autocast's copy of the whole model."""

    def pack(tensor: Tensor) -> Any:
        base = tensor if tensor._base is None else tensor._base
        if type(node := base.grad_fn).__name__ == "ToCopyBackward0" and node and not base._version:
            source: Any = getattr(node.next_functions[0][0], "variable", None)
            if source in weights and (source.device, source.stride()) == (
                base.device,
                base.stride(),
            ):
                return (
                    source,
                    tensor.dtype,
                    (tensor.shape, tensor.stride(), tensor.storage_offset()),
                )
        return tensor.detach(), tensor._version

    def unpack(packed: Any) -> Tensor:
        if len(packed) == 3:
            return packed[0].detach().to(packed[1], copy=True).as_strided(*packed[2])
        # With hooks, autograd leaves this check to them.
        if packed[0]._version != packed[1]:
            raise RuntimeError(
                f"A tensor of the shape {list(packed[0].shape)}, which the gradient needs, has "
                "been modified by an inplace operation."
            )
        return packed[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
