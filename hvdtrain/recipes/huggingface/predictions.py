"""What a `transformers` model answers for each example."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface.heads import class_names
from hvdtrain.recipes.labels import labelled

log = logging.getLogger(__name__)

_NEW_TOKENS = 64


def answers(model: Any, output: Any, mask: Tensor | None) -> list[Any]:
    """Read the output of a model that does not generate."""
    kind, problem = type(model).__name__, getattr(model.config, "problem_type", None)
    if "start_logits" in output:
        spans = torch.stack([output.start_logits.argmax(1), output.end_logits.argmax(1)], 1)
        return [{"start": start, "end": end} for start, end in spans.tolist()]
    if "logits" not in output or "pred_boxes" in output:
        raise UsageError(
            f"model=huggingface cannot read the output of {kind}: {', '.join(output)}. Write a "
            "subclass with a method predict(batch)."
        )
    logits, names = output.logits, class_names(model.config)
    if logits.dim() > 2:
        best = logits.argmax(1 if kind.endswith("Segmentation") else -1)
        if mask is None or mask.shape != best.shape:
            return list(best)
        return [row[kept] for row, kept in zip(best, mask.bool(), strict=True)]
    if kind.endswith("MultipleChoice"):
        return labelled(logits, None)
    if len(names) == 1 or problem == "regression":
        return logits.float().squeeze(1).tolist()
    if problem == "multi_label_classification":
        found = [
            {name: chance for name, chance in zip(names, row, strict=True) if chance > 0.5}
            for row in logits.float().sigmoid().tolist()
        ]
        return [{"labels": list(row), "probabilities": list(row.values())} for row in found]
    return labelled(logits, names)


class Generator:
    """Calls `generate` with `options`, and stops where the model's positions end."""

    def __init__(self, model: Any, options: Mapping[str, Any], positions: int | None) -> None:
        self._model, self._positions, self._warned = model, positions, False
        # generate would let max_new_tokens overrule max_length.
        usual = {} if options.get("max_length") else {"max_new_tokens": _NEW_TOKENS}
        self._options = {**usual, **options}

    def __call__(self, inputs: dict[str, Any], tokenizer: Any, skip: int = 0) -> list[Any]:
        """The first `skip` tokens are left out of the texts."""
        options = {"pad_token_id": tokenizer.pad_token_id, **self._options}
        continues = not self._model.config.is_encoder_decoder and "input_ids" in inputs
        given = inputs["input_ids"].shape[1] if continues else 1
        wanted = options.get("max_new_tokens") or (options.get("max_length") or 0) - given
        if self._positions and given + wanted > self._positions + 1:
            # The last token is never fed back, and so needs no position.
            options.pop("max_length", None)
            options["max_new_tokens"] = self._positions + 1 - given
            if not self._warned:
                log.warning(f"Generation is cut where the model's {self._positions} positions end.")
                self._warned = True
        try:
            output = self._model.generate(**inputs, **options)
        except ValueError as error:
            raise UsageError(f"generate failed: {error} Check model.generation.") from error
        texts = tokenizer.batch_decode(
            getattr(output, "sequences", output)[:, skip:], skip_special_tokens=True
        )
        each = len(texts) // len(next(iter(inputs.values())))
        return texts if each == 1 else [texts[n : n + each] for n in range(0, len(texts), each)]
