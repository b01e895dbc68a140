"""The text that `hvdtrain predict` reads."""

from typing import Any

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import tokens
from hvdtrain.recipes.huggingface.rows import read_rows
from hvdtrain.text import some


class Prompts:
    """Every line or row of the files, even an empty one, so that answers line up with them."""

    named_results = False

    def __init__(self, files: list[str], tokenizer: Any, most: int, column: str | int) -> None:
        self._tokenizer, self._types = tokenizer, tokens.token_types(tokenizer)
        rows = list(read_rows(files, [column], "utf-8"))
        self._names = [row.place for row in rows]
        encoded = tokenizer([row.fields[0] for row in rows], verbose=False) if rows else {}
        starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id)
        start = next(token for token in starts if token is not None)
        self._ids = [ids or [start] for ids in encoded.get("input_ids", [])]
        self.sizes = list(map(len, self._ids))
        if over := [n for n, size in zip(self._names, self.sizes, strict=True) if size > most]:
            raise UsageError(f"{some(over, 3)}: over the model's {most} tokens. Split the text.")

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return tokens.model_inputs(self._ids[index], self._types)

    def example_name(self, index: int) -> str:
        return self._names[index]

    def collate(self, examples: list[dict[str, Any]]) -> Any:
        return self._tokenizer.pad(examples, return_tensors="pt")
