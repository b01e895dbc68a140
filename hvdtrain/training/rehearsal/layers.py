"""What a task's layers keep, and what a forward pass does to it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from hvdtrain.adapter import Adapter
from hvdtrain.data.transfer import content_digest
from hvdtrain.text import some
from hvdtrain.training.rehearsal.stage import RefusedError, Stage
from hvdtrain.training.rehearsal.traces import untouched


def unregistered(task: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that ask for a gradient, but are hidden from `task.parameters()`."""
    own, found = set(task.parameters()), {}
    for prefix, module in task.named_modules():
        for key, value in vars(module).items():
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, dict | list | tuple) else [value]:
                tensors = item.parameters() if isinstance(item, nn.Module) else [item]
                for tensor in filter(torch.is_tensor, tensors):
                    if tensor.requires_grad and tensor.is_leaf and tensor not in own:
                        found[f"{prefix}.{key}".lstrip(".")] = tensor
    return found


def hidden_parameters(task: nn.Module) -> Iterator[str]:
    if names := unregistered(task):
        yield (
            f"{some(names, 4)} of {type(task).__name__} holds weights that require a gradient but "
            "are not among its parameters, so they have no optimizer and are not saved. Use "
            "nn.ModuleList, nn.ModuleDict or nn.Parameter, or freeze them."
        )


def self_changing_layers(task: nn.Module) -> Iterator[str]:
    if names := [name for name, layer in task.named_modules() if _has_max_norm(layer)]:
        yield (
            f"{some(names, 3)} has max_norm, which changes the rows that a rank happens to look "
            "up, so the ranks' weights drift apart. Leave it out, and limit the norm of the "
            "vectors that it returns: torch.renorm."
        )


def check_same_tensors(task: nn.Module, parameters: set[nn.Parameter], saved: set[str]) -> None:
    """Refuse a forward pass that has made new parameters, or buffers that no resume could load."""
    if new := [
        name for name, p in task.named_parameters() if p.requires_grad and p not in parameters
    ]:
        raise RefusedError(
            f"The forward pass makes the parameters {some(new, 4)}, which would have no optimizer. "
            "Make them in the constructor."
        )
    loads_itself = type(task).load_state_dict is not nn.Module.load_state_dict
    for prefix, module in task.named_modules():
        plain = type(module)._load_from_state_dict is nn.Module._load_from_state_dict
        new = sorted(_persistent(prefix, module) - saved)
        if new and plain and not (loads_itself or module._load_state_dict_pre_hooks):
            raise RefusedError(
                f"The forward pass registers the buffer {new[0]}, which a resume could not load. "
                "Register it in the constructor, or with persistent=False if it is a cache."
            )


def buffer_names(task: nn.Module) -> set[str]:
    return {name for prefix, module in task.named_modules() for name in _persistent(prefix, module)}


def badly_averaged_buffers(stage: Stage, batch: Any, other: Any) -> Iterator[str]:
    """A step keeps the mean of its microbatches' changes. That suits a running average alone."""
    with untouched(stage.task):
        start = _buffers(stage.task)
        if not start:
            return
        stage.loss(batch)
        once = _buffers(stage.task)
        stage.loss(batch)
        twice = _buffers(stage.task)
    with untouched(stage.task):
        stage.loss(other)
        otherwise = _buffers(stage.task)
    is_average = {
        name: _is_running_average(before, once[name], twice[name])
        for name, before in sorted(start.items())
        if {once[name].shape, twice[name].shape, otherwise[name].shape} == {before.shape}
        and not once[name].equal(otherwise[name])
    }

    def kind(name: str) -> tuple[str, torch.Size]:
        return name.rpartition(".")[0], start[name].shape[:1]

    # A codebook is worked out from the running averages beside it, with a row for each of theirs.
    averages = {kind(name) for name in is_average if is_average[name] and start[name].dim()}
    if names := [
        name for name in is_average if not is_average[name] and kind(name) not in averages
    ]:
        yield (
            f"The forward pass changes the buffer {some(names, 4)} as it would a queue, a table or "
            "a total. But every microbatch of a step starts from the same buffers; a float buffer "
            "then gets the mean of their changes, and an integer buffer the first microbatch's. "
            "Such state works only with batch.per_step=1 and batch.split=1. To add up a statistic, "
            "use self.log."
        )


def late_buffers(stage: Stage, batch: Any, other: Any) -> Iterator[str]:
    """Ranks agree only on the buffers that have a shape at the start."""
    unset, values = buffer_names(stage.task) - dict(stage.task.named_buffers()).keys(), []
    for each in (batch, other) if unset else ():
        with untouched(stage.task):
            stage.loss(each)
            values.append(
                {n: content_digest(b) for n, b in stage.task.named_buffers() if n in unset}
            )
    if names := sorted(name for name in unset if values[0].get(name) != values[1].get(name)):
        yield (
            f"The buffer {some(names, 4)} starts as None and is then set from the data, so ranks "
            "and resumes would not agree on it. Register it with its shape, as with torch.zeros."
        )


def drifting_parameters(stage: Stage, batch: Any) -> Iterator[str]:
    """Find parameters that each forward pass moves on, unlike those that it clamps or sets once."""
    task = stage.task
    plain = {n: p for n, p in task.named_parameters() if _is_plain(p) and p.numel()}

    def first_rows() -> dict[str, Tensor]:
        return {name: _first_row(p).to("cpu", copy=True) for name, p in plain.items()}

    with untouched(task), _twins_parted(plain, first_rows()):
        start = first_rows()
        stage.loss(batch)
        once = first_rows()
        if not (moved := [name for name in plain if not once[name].equal(start[name])]):
            return
        stage.loss(batch)
        twice = first_rows()
    place = "on_train_batch_end" if isinstance(task, Adapter) else "a hook's on_step"
    if names := [n for n in moved if twice[n].dist(once[n]) > 0.1 * once[n].dist(start[n]) > 1e-9]:
        yield (
            f"Each forward pass moves the parameters {some(names, 3)}, so how far they move in a "
            "step depends on how many microbatches a rank runs. Update a momentum teacher in "
            f"{place}, and keep running averages of the data in buffers."
        )


@contextlib.contextmanager
def _twins_parted(parameters: dict[str, nn.Parameter], rows: dict[str, Tensor]) -> Iterator[None]:
    """A teacher that still equals its student would not be seen to follow it."""
    last = {content_digest(row): name for name, row in rows.items()}
    varied = [name for name, row in rows.items() if row.min() < row.max()]
    twins = [name for name in varied if last[content_digest(rows[name])] != name]
    for name in twins:
        _first_row(parameters[name]).mul_(0.5)
    try:
        yield
    finally:
        for name in twins:
            _first_row(parameters[name]).copy_(rows[name])


def _first_row(parameter: Tensor) -> Tensor:
    return parameter.detach()[0] if parameter.dim() > 1 else parameter.detach()


def _is_plain(parameter: Tensor) -> bool:
    return (
        type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.itemsize > 1
    )


def _is_running_average(start: Tensor, once: Tensor, twice: Tensor) -> bool:
    """Does the same batch move it the same way again, by less? An overwritten part does not."""
    first, second = (once - start).flatten(), (twice - once).flatten()
    if not first.any():
        return True
    share = float(first.dot(second) / first.dot(first))
    is_parallel = (second - share * first).norm() <= 0.3 * first.norm()
    return bool(is_parallel and share < 1 - 1e-4 and (share > 1e-3 or first.all()))


def _buffers(task: nn.Module) -> dict[str, Tensor]:
    found = {}
    for prefix, module in task.named_modules():
        for name in () if isinstance(module, _NormBase) else _persistent(prefix, module):
            if (tensor := module._buffers[name.rpartition(".")[2]]) is not None:
                real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                found[name] = real.detach().to("cpu", torch.float32, copy=True).nan_to_num_(0, 0, 0)
    return found


def _persistent(prefix: str, module: nn.Module) -> set[str]:
    keys = module._buffers.keys() - module._non_persistent_buffers_set
    return {f"{prefix}.{key}".lstrip(".") for key in keys}


def _has_max_norm(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
