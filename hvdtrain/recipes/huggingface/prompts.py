"""The text that `hvdtrain predict` reads."""

import logging
from collections.abc import Mapping
from typing import Any

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import tokens
from hvdtrain.recipes.huggingface.rows import read_rows
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)


class Prompts:
    """Every line or row of the files, even an empty one, so that answers line up with them.

    `training` is the training set's `text_data`. Text that the model `continues` is never cut.
    """

    named_results = False

    def __init__(
        self,
        files: list[str],
        tokenizer: Any,
        most: int,
        training: Mapping[str, Any],
        continues: bool,
    ) -> None:
        self._tokenizer, self._types = tokenizer, tokens.token_types(tokenizer)
        rows = list(read_rows(files, [training.get("column", "text")], None, prompts=True))
        self._names = [row.place for row in rows]
        texts = [row.fields[0].strip() if training.get("strip") else row.fields[0] for row in rows]
        encoded = tokens.encode(tokenizer, texts)
        most = most if continues else min(most, training.get("max_length", most))
        if over := [n for n, ids in enumerate(encoded) if len(ids) > most]:
            names = some((self._names[n] for n in over), 3)
            if continues:
                raise UsageError(
                    f"{names}: the prompt is over the model's {most} tokens. Split the text."
                )
            log.warning(f"{plural(len(over), 'example')} cut to {most} tokens: {names}.")
            for n in over:
                (encoded[n],) = tokens.encode(tokenizer, [texts[n]], most=most)
        starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id)
        start = next(token for token in starts if token is not None)
        self._ids = [ids or [start] for ids in encoded]
        self.sizes = list(map(len, self._ids))

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return tokens.model_inputs(self._ids[index], self._types)

    def example_name(self, index: int) -> str:
        return self._names[index]

    def collate(self, examples: list[dict[str, Any]]) -> Any:
        return self._tokenizer.pad(examples, return_tensors="pt")
