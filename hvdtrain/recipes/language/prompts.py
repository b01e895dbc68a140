"""The prompts that `hvdtrain predict` gives a language model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvdtrain import UsageError
from hvdtrain.data.formats.records import read_plain
from hvdtrain.data.formats.text_files import suffix
from hvdtrain.recipes.huggingface import tokens
from hvdtrain.recipes.language import forms
from hvdtrain.recipes.language.forms import RowError
from hvdtrain.recipes.language.rows import ROWS, read_rows
from hvdtrain.recipes.language.template import ChatTemplate
from hvdtrain.recipes.language.tokenizing import blaming


class ChatPrompts:
    """A line of a text file is what the user says. A row may have a whole chat to answer."""

    named_results = False

    def __init__(self, files: list[str], tokenizer: Any, template: str | None, most: int) -> None:
        self._names, self._ids = [], []
        chat = ChatTemplate(tokenizer, template, fixed_day=False) if template else None
        for file in map(Path, files):
            for line, row in _rows(file):
                with blaming(file, line):
                    ids = _encoded(forms.prompt_of(row, bool(chat)), tokenizer, chat)
                if len(ids) > most:
                    raise UsageError(
                        f"{file}:{line} is over the model's {most} tokens. Shorten it."
                    )
                self._names.append(f"{file}:{line}")
                self._ids.append(ids)
        self.sizes = list(map(len, self._ids))

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> list[int]:
        return self._ids[index]

    def example_name(self, index: int) -> str:
        return self._names[index]

    def collate(self, examples: list[list[int]]) -> dict[str, Any]:
        return {"prompts": examples}


def _rows(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    if suffix(file) in ROWS:
        return read_rows(file, [("prompt",), ("messages",), ("text",)], None)
    return ((line, {"prompt": text}) for line, text in enumerate(read_plain(file), 1))


def _encoded(
    prompt: forms.Conversation | str, tokenizer: Any, chat: ChatTemplate | None
) -> list[int]:
    if isinstance(prompt, str):
        return tokens.encode(tokenizer, [prompt])[0] or [tokenizer.eos_token_id]
    if not chat:
        raise RowError("is a chat, but the model was trained on plain text. Give it a prompt.")
    text = chat.render(prompt.messages, prompt.options, ask=True)
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
