"""A causal language model on chats or plain tokens."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import tokens
from hvdtrain.recipes.huggingface.model import HuggingFace
from hvdtrain.recipes.language.batches import Example, TokenBatch, ids_of
from hvdtrain.recipes.language.prompts import ChatPrompts
from hvdtrain.recipes.language.scoring import Scorer
from hvdtrain.recipes.settings import check_count, is_number, require

# Of plain text, a sample goes on from this many tokens.
_PROMPT_TOKENS = 16


class LanguageModel(HuggingFace):
    """`dropout` replaces all of the model's own dropout probabilities.

    An evaluation generates answers to the first `samples` examples of each set, as a report.
    `text_data` and `chat` come from the training set's metadata; `HuggingFace` has the rest.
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
        lora: Mapping[str, Any] | None = None,
        from_config: Mapping[str, Any] | bool | None = None,
        save_frozen: bool = False,
        dropout: float | None = None,
        samples: int = 0,
        text_data: Mapping[str, Any] | None = None,
        chat: Mapping[str, Any] | None = None,
    ) -> None:
        check_count("model.samples", samples, least=0)
        is_chance = dropout is None or (is_number(dropout) and 0 <= dropout < 1)
        require(is_chance, "model.dropout", dropout, "at least 0 and below 1")
        more: dict[str, Any] = {
            "lora": lora,
            "from_config": from_config,
            "save_frozen": save_frozen,
        }
        super().__init__(
            name,
            kind,
            options,
            checkpointing,
            generation,
            freeze,
            groups,
            text_data=text_data,
            **more,
        )
        if not self._continues:
            raise UsageError(
                f"model.kind={kind} is not a causal language model. Use model=huggingface."
            )
        self._chat, self._samples, self._score = dict(chat or {}), samples, Scorer(self.model)
        if dropout is not None:
            _set_dropout(self.model, dropout)
        if (stop := self._chat.get("stop")) is not None:
            # A base model has not yet learnt to end with the template's token.
            ends = self.model.generation_config.eos_token_id
            ends = ends if isinstance(ends, list) else [ends] * (ends is not None)
            self.model.generation_config.eos_token_id = list(dict.fromkeys([*ends, stop]))

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        if not isinstance(batch, TokenBatch):
            return super().loss(batch)
        if batch.examples[0].is_pair:
            raise UsageError("data=preferences would train on rejected answers too. Set model=dpo.")
        log_probs, balance = self._log_probs(batch)
        loss, count = -log_probs.sum(), len(log_probs)
        return loss + balance * count if balance is not None and self.training else loss, count

    def statistics(self, batch: Any) -> Mapping[str, Any]:
        if not isinstance(batch, TokenBatch):
            return super().statistics(batch)
        loss, count = self.loss(batch)
        return {"loss": loss, "count": count, "samples": self._sampled(batch)}

    def scores(self, totals: Mapping[str, Any]) -> Mapping[str, Any]:
        scores = super().scores({name: each for name, each in totals.items() if name != "samples"})
        return {**scores, "perplexity": math.exp(min(scores["loss"], 700))}

    def reports(self, totals: Mapping[str, Any]) -> Mapping[str, str]:
        texts = [
            f"## Example {number + 1}\n{prompt}\n\n"
            f"### In the data\n{answer}\n\n### Generated\n{own}\n"
            for number, prompt, answer, own in sorted(map(tuple, totals.get("samples", ())))
        ]
        return {"samples.txt": "\n".join(texts)} if texts else {}

    def inputs(self, files: list[str]) -> Any:
        most = tokens.length_limit(self._tokenizer, self._positions)
        template = self._chat.get("template")
        return ChatPrompts(files, self._tokenizer, template, most)

    def predict(self, batch: Any) -> Sequence[Any] | Tensor:
        if isinstance(batch, TokenBatch):
            return self._answers([_prompt_and_answer(example)[0] for example in batch.examples])
        return self._answers(batch["prompts"]) if "prompts" in batch else super().predict(batch)

    def export(self, folder: Path) -> Sequence[str] | Mapping[str, Any]:
        changed = super().export(folder)
        if self._chat and (tokenizer := self._load_tokenizer()):
            tokenizer.chat_template = self._chat["template"]
            tokenizer.save_pretrained(folder)
        return changed

    def _log_probs(self, batch: TokenBatch) -> tuple[Tensor, Tensor | None]:
        if self._positions and (longest := max(batch.lengths)) > self._positions:
            raise UsageError(
                f"An example has {longest:,} tokens, but {self._name} has {self._positions:,} "
                f"positions. Set data.train.max_length={self._positions}."
            )
        return self._score(batch)

    def _sampled(self, batch: TokenBatch) -> list[list[Any]]:
        chosen = [example for example in batch.examples if example.number < self._samples]
        parts = list(map(_prompt_and_answer, chosen))
        answers = self._answers([prompt for prompt, _ in parts])
        return [
            [example.number, *map(self._tokenizer.decode, part), str(answer)]
            for example, part, answer in zip(chosen, parts, answers, strict=True)
        ]

    def _answers(self, prompts: list[list[int]]) -> list[Any]:
        """Prompts of one length run together, since penalties on repetition would count padding."""
        results: dict[int, Any] = {}
        for length in sorted(set(map(len, prompts))):
            rows = [row for row, prompt in enumerate(prompts) if len(prompt) == length]
            ids = torch.tensor([prompts[row] for row in rows], device=self.model.device)
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            results |= zip(rows, self._generate(inputs, self._tokenizer, length), strict=True)
        return [results[row] for row in range(len(prompts))]


def _prompt_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """Split at the last answer. Of plain text, take the longest document."""
    sequence = (
        example.sequences[0]
        if example.is_pair
        else max(example.sequences, key=lambda each: (each < 0).sum())
    )
    end = int(np.flatnonzero(sequence < 0)[-1]) + 1
    given = np.flatnonzero(sequence[:end] >= 0)
    start = int(given[-1]) + 1 if len(given) else 0
    start = start if start > 1 else min(_PROMPT_TOKENS, max(1, end // 2))
    ids = ids_of(sequence).tolist()
    return ids[:start], ids[start:end]


def _set_dropout(model: torch.nn.Module, rate: float) -> None:
    """An adapter keeps its own rate."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
            module.p = rate
        for key, value in list(vars(module).items()):
            if "dropout" in key and type(value) is float:
                setattr(module, key, rate)
