"""A `transformers` model as a task: its mean loss becomes a sum with the right count."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdtrain import UsageError
from hvdtrain.modes import eval_mode
from hvdtrain.recipes.huggingface import heads, library, tokens
from hvdtrain.recipes.huggingface.images import ImageInputs
from hvdtrain.recipes.huggingface.library import IGNORED
from hvdtrain.recipes.huggingface.loading import check_data, held_remarks, load_model
from hvdtrain.recipes.huggingface.lora import Adapter
from hvdtrain.recipes.huggingface.origin import Origin
from hvdtrain.recipes.huggingface.padding import Batch, Group, Padding
from hvdtrain.recipes.huggingface.predictions import Generator, answers
from hvdtrain.recipes.huggingface.prompts import Prompts
from hvdtrain.recipes.huggingface.untrained import new_model
from hvdtrain.recipes.image.preprocessing import Transform
from hvdtrain.recipes.settings import check_section, check_switch
from hvdtrain.recipes.wrapper import Wrapper

log = logging.getLogger(__name__)

_TARGETS = (
    *("labels", "decoder_input_ids", "decoder_attention_mask", "start_positions", "end_positions"),
)


class HuggingFace(Wrapper):
    """`kind` is a key of `library.KINDS` or a class of transformers.

    `options` go to `from_pretrained`, and `generation` to `generate` when predicting. `transform`
    is for the image files given to `predict`. The arguments from `classes` to `preprocessing` come
    from the training set's metadata. `lora` has the settings of `peft.LoraConfig`. `from_config`
    starts from new weights, and may have changes to the config. `save_frozen` puts the frozen
    pretrained weights in every checkpoint, and by default is true unless there is an adapter.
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
        classes: Sequence[str] | int | None = None,
        text_data: Mapping[str, Any] | None = None,
        image_size: int | None = None,
        channels: int = 3,
        preprocessing: Mapping[str, Any] | None = None,
        transform: Transform = None,
        lora: Mapping[str, Any] | None = None,
        from_config: Mapping[str, Any] | bool | None = None,
        save_frozen: bool | None = None,
    ) -> None:
        check_section("model.options", options, "dtype=bfloat16")
        check_section("model.generation", generation, "max_new_tokens=64")
        check_switch("model.checkpointing", checkpointing)
        check_switch("model.save_frozen", save_frozen)
        options, text = dict(options or {}), dict(text_data or {})
        names = list(map(str, range(classes) if isinstance(classes, int) else classes or ()))
        hub, origin = library.hub_options(options), Origin(name, options)
        is_new, has_adapter = (each not in (None, False) for each in (from_config, lora))
        if is_new and has_adapter:
            raise UsageError(
                "model.lora would freeze the new weights of model.from_config. Unset one."
            )
        with held_remarks() as remarks:
            if is_new:
                fitted = heads.naming(names) if names and "classification" in kind.lower() else {}
                if text and text["tokenizer"] != name:
                    fitted |= tokens.special_ids(tokens.load_tokenizer(text["tokenizer"]))
                model = new_model(name, kind, options, from_config, text.get("ids"), fitted)
            else:
                model = load_model(origin, kind, options, names, text)
            check_data(model, name, kind, text)
            if tokens.embedding_rows(model):
                own = None if text else tokens.tokenizer_if_present(name, **hub)
                ids = tokens.id_count(own) if own else text.get("ids", 0)
                tokens.grow_embeddings(model, ids, name)
        save_frozen = not has_adapter if save_frozen is None else save_frozen
        if getattr(model, "_hf_peft_config_loaded", False) and (has_adapter or not save_frozen):
            raise UsageError(
                f"model.name={name} is an adapter. To train it further, set model.name to its base "
                f"model, and set train.init_from={name}. Or export its run with --merge, and name "
                "that."
            )
        adapter = Adapter(model, lora or {}, origin) if has_adapter else None
        super().__init__(model, freeze, groups)
        self._adapter, self._is_new, self._is_merged = adapter, is_new, False
        self._frozen_source: dict[str, Any] | None = None
        loaded = origin.take_loaded(model)
        if not save_frozen and (not adapter or adapter.keeps_base):
            self._frozen_source = {"source": name, "revision": origin.revision, "names": loaded}
            self._frozen_source |= {"settings": adapter.scaling} if adapter else {}
        self.model: Any
        self.__dict__["model"] = model  # the same, untyped and not registered twice
        self._merged_options = {k: v for k, v in options.items() if not k.endswith("dtype")}
        self._name, self._hub, self._text, self._remarks = name, hub, text, remarks
        self._positions = tokens.positions(model) if model.main_input_name == "input_ids" else None
        self._padding = Padding(model)
        self._images, self._transform = None, transform
        if image_size and model.main_input_name == "pixel_values":
            self._images = ImageInputs(model, name, hub, image_size, channels, preprocessing)
        elif transform is not None:
            raise UsageError("model.transform is for an image model on an image dataset. Unset it.")
        self._generate = Generator(model, generation or {}, self._positions)
        if generation and not model.can_generate():
            log.warning(
                f"model.generation has no effect: {type(model).__name__} does not generate."
            )
        self._classifies = "Classification" in type(model).__name__
        self._continues = model.can_generate() and not model.config.is_encoder_decoder
        self._shifted: bool | None = None if self._continues else False
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})

    def parameter_groups(self) -> list[dict[str, Any]]:
        # Only training calls this. For eval and predict, trained weights replace the new ones.
        while self._remarks:
            log.log(*self._remarks.pop(0))
        return super().parameter_groups()

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        groups_of = self._groups_of
        if torch.compiler.is_compiling():  # it reads lengths, which no graph can hold
            groups_of = torch.compiler.disable(groups_of)
        parts = [self._run(part)[1:] for _, part in groups_of(batch)]
        losses, counts = zip(*parts, strict=True)
        return sum(losses[1:], losses[0]), sum(counts[1:], counts[0])

    def statistics(self, batch: Any) -> Mapping[str, Any]:
        sums: dict[str, Any] = {"loss": 0, "count": 0}
        for _, part in self._groups_of(batch):
            output, loss, count = self._run(part)
            labels = part.get("labels")
            if self._classifies and labels is not None and not labels.is_floating_point():
                best = output.logits.argmax(-1)
                self.log("accuracy", (best == labels.view_as(best)).sum(), count)
            sums = {"loss": sums["loss"] + loss, "count": sums["count"] + count}
        return sums

    def inputs(self, files: list[str]) -> Any:
        if self._images:
            return self._images.files(files, self._transform)
        if self.model.main_input_name != "input_ids":
            return super().inputs(files)
        most = tokens.length_limit(self._tokenizer, self._positions)
        return Prompts(files, self._tokenizer, most, self._text, self._continues)

    def predict(self, batch: Any) -> Sequence[Any] | Tensor:
        inputs = {k: v for k, v in self._arguments(batch).items() if k not in _TARGETS}
        results: dict[int, Any] = {}
        # Penalties on repetition and limits on length would count padding as part of the prompt.
        for rows, part in self._groups_of(inputs, unpadded=self.model.can_generate()):
            if self.model.can_generate():
                found = self._generate(part, self._tokenizer)
            else:
                found = answers(self.model, self._padding.forward(part), part.get("attention_mask"))
            results |= zip(rows or range(len(found)), found, strict=True)
        return [results[row] for row in range(len(results))]

    def frozen_source(self) -> Mapping[str, Any] | None:
        return self._frozen_source

    def merge_adapter(self) -> None:
        assert self._adapter
        self._adapter.merge()
        self._adapter, self._is_merged = None, True

    def export(self, folder: Path) -> Sequence[str] | Mapping[str, Any]:
        # An image or audio model has a processor, a text model a tokenizer, and some neither.
        processor = library.if_present("AutoProcessor", self._name, **self._hub)
        if processor and not hasattr(processor, "get_vocab"):
            processor.save_pretrained(folder)
        if tokenizer := self._load_tokenizer():
            tokenizer.save_pretrained(folder)
            self._padding.give_pad_id(tokenizer)
        if self._adapter:
            self._adapter.save(folder)
            return {"name": os.path.abspath(self._name)} if os.path.isdir(self._name) else []
        self.model.save_pretrained(folder)
        if self._is_merged:
            return {"name": folder, "lora": None, "options": self._merged_options}
        return {"name": folder, "from_config": None} if self._is_new else ["name"]

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any
    ) -> Any:
        tokens.fit_embeddings_to(self.model, state_dict)
        return super().load_state_dict(state_dict, *arguments, **options)

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = self._load_tokenizer() or tokens.load_tokenizer(self._name, **self._hub)
        return tokens.padding_on_the_right(tokenizer)

    def _load_tokenizer(self) -> Any:
        """Return the tokenizer that the data was read with. In an export that is the model's."""
        own = tokens.tokenizer_if_present(self._name, **self._hub)
        if not self._text or (own and tokens.digest(own) == self._text["digest"]):
            return own
        theirs = tokens.load_tokenizer(self._text["tokenizer"])
        if tokens.digest(theirs) != self._text["digest"]:
            log.warning(f"The tokenizer in {self._text['tokenizer']} has changed since training.")
        return theirs

    def _arguments(self, batch: Any) -> Mapping[str, Any]:
        if self._images and isinstance(batch, list | tuple):
            return self._images(batch)
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"A transformers model needs dict batches, not a {type(batch).__name__}. For the "
                "image datasets, set model.kind=image_classification. For data=chat or "
                "data=tokens, set model=language_model."
            )
        return batch

    def _groups_of(self, batch: Any, unpadded: bool = False) -> list[Group]:
        batch = self._arguments(batch)
        tokens.check_length(batch, self._positions, self.model.can_generate(), self._name)
        return self._padding.groups(batch, unpadded)

    def _run(self, batch: Batch) -> tuple[Any, Tensor, float | Tensor]:
        labels, kind = batch.get("labels"), type(self.model).__name__
        output = self._padding.forward(batch)
        if output.get("loss") is None:
            raise UsageError(
                f"{self._name} gave no loss for a batch with the keys {', '.join(batch)}. Add the "
                "labels to each example."
            )
        if kind.endswith("ForCTC"):
            summed = self.model.config.ctc_loss_reduction == "sum"
            return output, output.loss * (1 if summed else len(labels)), len(labels)  # type: ignore[arg-type]
        if not torch.is_tensor(labels) or labels.is_floating_point():
            examples = len(next(iter(batch.values())))
            return output, output.loss * examples, examples
        ignored = getattr(self.model.config, "semantic_loss_ignore_index", IGNORED)
        ignored = ignored if kind.endswith("SemanticSegmentation") else IGNORED
        count = ((labels[..., 1:] if self._shifts(batch) else labels) != ignored).sum()
        # The mean of nothing is NaN.
        return output, torch.where(count > 0, output.loss * count, 0), count

    def _shifts(self, batch: Batch) -> bool:
        """Ask the model whether it scores the first label: most decoders do not, but some do."""
        if self._shifted is None:
            labels = torch.full_like(batch["labels"], IGNORED)
            labels[..., 0] = 0
            with torch.no_grad(), eval_mode(self):
                loss = self._padding.forward({**batch, "labels": labels}).loss
            self._shifted = bool(loss.isnan() or loss == 0)
        return self._shifted
