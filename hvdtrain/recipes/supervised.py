"""Any `nn.Module` with a criterion."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain import UsageError
from hvdtrain.recipes.image.files import ImageFiles
from hvdtrain.recipes.image.preprocessing import Transform
from hvdtrain.recipes.labels import labelled, widened
from hvdtrain.recipes.wrapper import Wrapper


class Supervised(Wrapper):
    """The loss is `criterion(module(*inputs), target)`, weighted as PyTorch's own mean is.

    A batch is (*inputs, target), or a dict whose `target` key holds the target and whose other
    values, or those named in `features`, are the inputs in order.
    """

    def __init__(
        self,
        module: nn.Module,
        criterion: Callable[..., Tensor] | None = None,
        target: str = "target",
        features: Sequence[str] | None = None,
        freeze: Sequence[str] = (),
        groups: Sequence[Mapping[str, Any]] = (),
        classes: Sequence[str] | None = None,
        image_size: int | None = None,
        channels: int = 3,
        transform: Transform = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(module, freeze, groups)
        self.criterion = criterion or nn.CrossEntropyLoss()
        self._target, self._features, self._classes = target, features, classes
        self._picture = image_size and (image_size, channels, preprocessing, transform)
        self._classifies = isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss)
        self._per_example = getattr(self.criterion, "reduction", None) == "batchmean"
        if hasattr(self.criterion, "reduction"):
            self.criterion.reduction = "none"
        if isinstance(self.criterion, nn.Module) and not list(self.criterion.parameters()):
            # Class weights come from the config, and are not part of the model.
            for name, buffer in list(self.criterion.named_buffers(recurse=False)):
                self.criterion.register_buffer(name, buffer, persistent=False)

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        inputs, target = self._split(batch)
        return self._summed(self.module(*inputs), target)

    def statistics(self, batch: Any) -> Mapping[str, Any]:
        inputs, target = self._split(batch)
        output = self.module(*inputs)
        loss, count = self._summed(output, target)
        if self._classifies and not target.is_floating_point():
            counted = target != self.criterion.ignore_index  # type: ignore[union-attr]
            self.log("accuracy", (output.argmax(1) == target).sum(), counted.sum())
        return {"loss": loss, "count": count}

    def inputs(self, files: list[str]) -> Any:
        return ImageFiles(files, *self._picture) if self._picture else super().inputs(files)

    def predict(self, batch: Any) -> Sequence[Any] | Tensor:
        output = self.module(*self._split(batch, need_target=False)[0])
        if not self._classifies:
            return output
        return labelled(output, self._classes) if output.dim() == 2 else output.argmax(1)

    def _split(self, batch: Any, need_target: bool = True) -> tuple[list[Any], Any]:
        if isinstance(batch, Mapping):
            names = self._features or [name for name in batch if name != self._target]
            needed = [*names, self._target] if need_target else names
            if absent := [name for name in needed if name not in batch]:
                raise UsageError(
                    f"A batch has no {absent[0]!r}. Its keys are {', '.join(batch)}. Name the "
                    "right keys in model.target and model.features."
                )
            return [batch[name] for name in names], batch.get(self._target)
        if isinstance(batch, list | tuple) and len(batch) > 1:
            return list(batch[:-1]), batch[-1]
        if need_target:
            raise UsageError(
                "model=supervised got a batch with no target. Make the dataset's examples (input, "
                "target) tuples, or dicts."
            )
        return list(batch) if isinstance(batch, list | tuple) else [batch], None

    def _summed(self, output: Any, target: Tensor) -> tuple[Tensor, float | Tensor]:
        if target.dtype == torch.float64 and getattr(output, "dtype", None) != torch.float64:
            target = target.float()  # Python's floats are collated as doubles
        elementwise = isinstance(
            self.criterion, nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss
        )
        if elementwise and output.shape != target.shape:
            if output.squeeze().shape != target.squeeze().shape:
                raise UsageError(
                    f"The output's shape is {list(output.shape)} and the target's "
                    f"{list(target.shape)}, so the loss would compare the wrong values. Give the "
                    "two one shape."
                )
            target = target.view_as(output)
        losses = self.criterion(widened(output) if self._classifies else output, target)
        if losses.dim() == 0:  # a function, taken to give the mean over the examples
            return losses * len(target), len(target)
        if self._classifies and not target.is_floating_point():
            criterion: Any = self.criterion
            counted = target != criterion.ignore_index
            weights = 1 if criterion.weight is None else criterion.weight[target * counted]
            return losses.sum(), (counted * weights).sum()
        return losses.sum(), len(target) if self._per_example else losses.numel()
