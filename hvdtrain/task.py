"""What a model must offer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdtrain.errors import UsageError
from hvdtrain.media import copied

Logged = list[tuple[str, Any, Any]]


class Task(torch.nn.Module):
    """A model with its loss. Only `loss` is required.

    Methods return sums, never means: the engine adds them up over all microbatches and divides
    once, so the result does not depend on how the examples were split.

    A loss over all of a step's examples is two methods in place of `loss`: `embed(batch)` returns
    tensors with a row for each example, and `joint_loss(embedded)` gets all rows and returns
    (sum, count). They are not defined here, where they would hide a layer named `embed`.
    """

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        """Return the loss summed over the batch, and how many things it sums (examples, tokens)."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(batch)")

    def log(self, name: str, total: float | Tensor, count: float | Tensor | None = None) -> None:
        """From `loss`, record a sum. It is reported per `count`, by default the loss's count."""
        if (logged := self.__dict__.get("_logged")) is not None:
            logged.append(
                (name, *(v.detach() if torch.is_tensor(v) else v for v in (total, count)))
            )

    def log_text(self, name: str, text: str) -> None:
        """From `loss`, `statistics` or `scores`, record text, as `log_image` does an image."""
        _log_media(self, "text", name, text)

    def log_image(self, name: str, image: Any) -> None:
        """From `loss`, `statistics` or `scores`, record an image, or a batch or list as a grid.

        It takes tensors and arrays (HW, CHW or HWC), PIL images and matplotlib figures. Call it on
        every batch: a name is kept once in an evaluation and once in `log.media_every_steps`
        steps, from the first microbatch that logs it.
        """
        _log_media(self, "image", name, image)

    def statistics(self, batch: Any) -> Mapping[str, Any]:
        """Return sums over one evaluation batch: numbers, tensors of one shape, or lists."""
        loss, count = self.loss(batch)
        return {"loss": loss, "count": count}

    def scores(self, totals: Mapping[str, Any]) -> Mapping[str, Any]:
        """Turn `statistics`, added up over a whole set, into scores: by default, per count."""
        count = totals.get("count", totals["examples"])
        return {
            name: total / count if count else float("nan")
            for name, total in totals.items()
            if name not in ("count", "examples")
        }

    def reports(self, totals: Mapping[str, Any]) -> Mapping[str, str]:
        """Turn the same sums into text files for people, by file name."""
        return {}

    def initialize(self, module: torch.nn.Module) -> None:
        """Set one module's starting weights. It is called for each, children first.

        A task that defines this is constructed with its parameters on the meta device, so no rank
        need ever hold them all. It must then give every one its values here.
        """

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's groups. A group's `lr` is scaled and scheduled like `optim.lr`."""
        return [{"params": list(self.parameters())}]

    def noisy_parameters(self) -> list[torch.nn.Parameter]:
        """Return the parameters that `train.weight_noise` disturbs: by default, all matrices."""
        return [parameter for parameter in self.parameters() if parameter.dim() > 1]

    def frozen_source(self) -> Mapping[str, Any] | None:
        """Say which weights the constructor loads from elsewhere: `names`, `source`, `revision`.

        While those are frozen, a checkpoint has only their checksums.
        """
        return None

    def training_flops(self, length: float) -> float | None:
        """Return the FLOPs of a forward and a backward pass over an example of that size."""
        return None

    def inputs(self, files: list[str]) -> Any:
        """Return a dataset of the files given to `hvdtrain predict`."""
        raise UsageError(
            f"{type(self).__name__} cannot read files by itself. Give it a method inputs(files), "
            "or name a dataset: data.val._target_=..."
        )

    def predict(self, batch: Any) -> Sequence[Any] | Tensor:
        """Return a result for each example: text, numbers, or lists and dicts of those."""
        raise UsageError(f"{type(self).__name__} needs a method predict(batch), one result each.")

    def export(self, folder: Path) -> Sequence[str] | Mapping[str, Any]:
        """Add files to an export. Returns the constructor arguments that should then name it.

        Or it returns the arguments' new values, with `folder` for those.
        """
        return []


# Traced, each new text or interval would be compiled anew. torch.compiler.disable would import the
# compiler with this module.
@torch._disable_dynamo
def _log_media(task: Task, kind: str, name: str, value: Any) -> None:
    if (listener := task.__dict__.get("_media_listener")) is not None:
        unwanted, logged = listener
        if not (isinstance(name, str) and (kind, name) in unwanted):
            logged.append(copied(kind, name, value))


def start_logging(task: Task) -> Logged:
    """Return a new list, to which `task.log` adds (name, total, count) from now on."""
    task.__dict__["_logged"] = logged = []  # type: ignore[var-annotated]
    return logged
