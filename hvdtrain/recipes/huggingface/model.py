"""A `transformers` model as a task: its mean loss becomes a sum with the right count."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdtrain import UsageError
from hvdtrain.modes import eval_mode
from hvdtrain.recipes.huggingface import library
from hvdtrain.recipes.huggingface.text import IGNORED, Prompts
from hvdtrain.recipes.labels import labelled
from hvdtrain.recipes.wrapper import Wrapper


class HuggingFace(Wrapper):
    """`kind` is a key of `library.KINDS` or a class of transformers.

    `options` go to `from_pretrained`, and `generation` to `generate` when predicting.
    """

    def __init__(
        self,
        name: str,
        kind: str = "causal_lm",
        options: Mapping[str, Any] | None = None,
        checkpointing: bool = False,
        generation: Mapping[str, Any] | None = None,
        freeze: Sequence[str] = (),
        groups: Sequence[Mapping[str, Any]] = (),
        classes: Sequence[str] | None = None,
    ) -> None:
        # Half-precision weights would lose small updates; train.precision is for speed.
        settings: dict[str, Any] = {"dtype": torch.float32, "use_safetensors": True}
        if classes and "classification" in kind.lower():
            settings["id2label"] = dict(enumerate(classes))
            settings["label2id"] = {label: number for number, label in enumerate(classes)}
        if (options or {}).get("use_kernels"):
            os.environ["USE_HUB_KERNELS"] = "YES"  # the engine turns them off
        else:
            settings["use_kernels"] = False  # on a GPU it would fetch code from the hub
        loader = library.model_class(kind)
        self.model: Any
        super().__init__(
            library.pretrained(loader, name, **settings | dict(options or {})), freeze, groups
        )
        self.__dict__["model"] = self.module  # the same, untyped and not registered twice
        self._name, self._generation = name, {"max_new_tokens": 64, **(generation or {})}
        self._classifies = "Classification" in type(self.module).__name__
        self._shifted: bool | None = None if self._continues_text else False
        if checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        config = self.model.config
        # A decoder finds the end of a padded row by this.
        if self._classifies and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = getattr(config, "eos_token_id", None)

    @property
    def _continues_text(self) -> bool:
        return self.model.can_generate() and not self.model.config.is_encoder_decoder

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        return self._run(batch)[1:]

    def statistics(self, batch: Any) -> Mapping[str, Any]:
        output, loss, count = self._run(batch)
        labels = batch.get("labels")
        if self._classifies and labels is not None and not labels.is_floating_point():
            self.log("accuracy", (output.logits.argmax(-1) == labels).sum(), count)
        return {"loss": loss, "count": count}

    def inputs(self, files: list[str]) -> Any:
        return Prompts(files, self._name)

    def predict(self, batch: Any) -> Sequence[Any] | Tensor:
        inputs = {
            key: value for key, value in batch.items() if key not in ("labels", "decoder_input_ids")
        }
        if not self.model.can_generate():
            logits, names = self.model(**inputs).logits, self.model.config.id2label
            if logits.dim() > 2:
                kept = inputs["attention_mask"].bool()
                return [row[mask] for row, mask in zip(logits.argmax(-1), kept, strict=True)]
            return (
                labelled(logits, [names[n] for n in sorted(names)])
                if len(names) > 1
                else logits[:, 0]
            )
        if self._continues_text:  # padding goes on the left, so that the text goes on from its end
            order = inputs["attention_mask"].argsort(dim=1, stable=True)
            inputs = {key: value.gather(1, order) for key, value in inputs.items()}
        tokenizer = self._tokenizer()
        tokens = self.model.generate(
            **inputs, pad_token_id=tokenizer.pad_token_id, **self._generation
        )
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def export(self, folder: Path) -> Sequence[str]:
        self.model.save_pretrained(folder)
        # An image or audio model has a processor, a text model a tokenizer, and some neither.
        with contextlib.suppress(UsageError):
            library.pretrained(library.transformers().AutoProcessor, self._name).save_pretrained(
                folder
            )
        return ["name"]

    def _tokenizer(self) -> Any:
        if "_loaded_tokenizer" not in self.__dict__:
            self._loaded_tokenizer = library.load_tokenizer(self._name)
        return self._loaded_tokenizer

    def _run(self, batch: Any) -> tuple[Any, Tensor, float | Tensor]:
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"A transformers model needs dict batches, not a {type(batch).__name__}."
            )
        output = self.model(**batch)
        if output.get("loss") is None:
            raise UsageError(f"{self._name} gave no loss for {', '.join(batch)}. Add the labels.")
        labels = batch.get("labels")
        if type(self.module).__name__.endswith("ForCTC"):
            summed = self.model.config.ctc_loss_reduction == "sum"
            return output, output.loss * (1 if summed else len(labels)), len(labels)  # type: ignore[arg-type]
        if not torch.is_tensor(labels) or labels.is_floating_point():
            examples = len(next(iter(batch.values())))
            return output, output.loss * examples, examples
        count = ((labels[..., 1:] if self._shifts(batch) else labels) != IGNORED).sum()
        # The mean of nothing is NaN.
        return output, torch.where(count > 0, output.loss * count, 0), count

    def _shifts(self, batch: Any) -> bool:
        """Ask the model whether it scores the first label: most decoders do not, but some do."""
        if self._shifted is None:
            labels = torch.full_like(batch["labels"], IGNORED)
            labels[..., 0] = 0
            with torch.no_grad(), eval_mode(self):
                loss = self.model(**{**batch, "labels": labels}).loss
            self._shifted = bool(loss.isnan() or loss == 0)
        return self._shifted
