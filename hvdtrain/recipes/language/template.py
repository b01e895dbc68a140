"""Put a chat through the model's template, and find the assistant's turns in the result."""

import datetime
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from hvdtrain import UsageError
from hvdtrain.data.formats.text_files import read_text
from hvdtrain.recipes.huggingface import tokens
from hvdtrain.recipes.language.forms import Conversation, Message, RowError, shared_length

Span = tuple[int, int]

_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
# In place of today, or a run's tokens would change overnight.
_FIXED_DAY = datetime.datetime(2025, 1, 1)
_STAND_IN = "\u2603 answer \u2603"
_QUESTION = {"role": "user", "content": "?"}


def find_template(given: str | None, tokenizer: Any) -> str | None:
    """Return the text of a Jinja file, or the template of a named model, or the tokenizer's own."""
    if given and (Path(given).expanduser().is_file() or given.endswith((".jinja", ".j2"))):
        return read_text(given)
    found = (tokens.load_tokenizer(given) if given else tokenizer).chat_template
    if given and not found:
        raise UsageError(f"data.train.template={given} has no chat template. Name another.")
    return found.get("default") if isinstance(found, dict) else found


class ChatTemplate:
    def __init__(self, tokenizer: Any, text: str, fixed_day: bool = True) -> None:
        self._tokenizer, self._text = tokenizer, text
        if fixed_day:
            self._text = _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), text)

    def render(self, messages: list[Message], options: dict[str, Any], ask: bool = False) -> str:
        """With `ask`, it ends where the assistant's answer is to begin."""
        return self._apply(messages, options, tokenize=False, add_generation_prompt=ask)

    def encode(self, chat: Conversation) -> tuple[list[int], list[bool]]:
        """Return the tokens, and which of them are trained."""
        messages, options = chat.messages, chat.options
        answers = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        turns = [n for n in answers if n >= chat.first and messages[n].get("weight", 1)]
        if not turns:
            return [], []
        if "tool_calls" not in self._text and any(messages[n].get("tool_calls") for n in turns):
            raise RowError(
                "has tool_calls, which the chat template would leave out. Set data.train.template "
                "to one that has them."
            )
        if turns == answers and _MARKS_TURNS.search(self._text):
            marked = self._apply(
                messages, options, return_dict=True, return_assistant_tokens_mask=True
            )
            return marked["input_ids"], list(map(bool, marked["assistant_masks"]))
        whole = self.render(messages, options)
        spans = [self._span(chat, turn, whole) for turn in turns]
        encoded = self._tokenizer(
            whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ends = [end for _, end in encoded["offset_mapping"]]
        return encoded["input_ids"], [any(a < end <= b for a, b in spans) for end in ends]

    @cached_property
    def stop_token(self) -> int | None:
        """The special token that ends an answer."""
        ids = self._tokenizer(self._closing, add_special_tokens=False)["input_ids"]
        return next((each for each in ids if each in self._special.values()), None)

    @cached_property
    def _special(self) -> dict[str, int]:
        return self._tokenizer.get_added_vocab()

    @cached_property
    def _closing(self) -> str:
        """What follows the last answer of a chat."""
        chat = [_QUESTION, {"role": "assistant", "content": _STAND_IN}]
        return self.render(chat, {}).partition(_STAND_IN)[2]

    def _span(self, chat: Conversation, turn: int, whole: str) -> Span:
        """An answer is what the template adds to the prompt that would ask for it."""
        messages, options = chat.messages, chat.options
        prompt = self.render(messages[:turn], options, ask=True) if turn else None
        is_last = turn == len(messages) - 1
        so_far = whole if is_last else self.render(messages[: turn + 1], options)
        follows = prompt is not None and whole.startswith(prompt)
        if prompt is not None and follows and whole.startswith(so_far):
            return len(prompt), len(so_far)
        start, end = self._by_difference(chat, turn, whole)
        return min(start, len(prompt or "")) if follows else start, end

    def _by_difference(self, chat: Conversation, turn: int, whole: str) -> Span:
        """Some templates rewrite earlier turns. Then see what changes with another answer."""
        messages = list(chat.messages)
        messages[turn] = {**messages[turn], "content": _STAND_IN}
        before, found, after = self.render(messages, chat.options).partition(_STAND_IN)
        start = shared_length(before, whole)
        if messages[turn].get("tool_calls"):
            # The calls follow the content or replace it, and the turn's end follows them.
            if not found:
                start = shared_length(self._without_calls(chat, turn), whole)
            closing = self._closing.strip()
            if closing and (end := whole.find(closing, start)) >= 0:
                return start, end + len(self._ending(whole[end:]))
        elif found and whole.endswith(after):
            end = len(whole) - len(after)
            return start, end + len(self._ending(after))
        raise RowError(
            f"has a turn (number {turn + 1}) that cannot be found in what the chat template "
            "writes. Set data.train.template to one that marks answers with {% generation %}."
        )

    def _without_calls(self, chat: Conversation, turn: int) -> str:
        answer = {"role": "assistant", "content": _STAND_IN}
        return self.render([*chat.messages[:turn], answer], chat.options)

    def _ending(self, rest: str) -> str:
        """Return the start of `rest` that closes an answer, which the model must learn too."""
        usual = rest[: shared_length(rest, self._closing)]
        space = len(rest) - len(rest.lstrip())
        marks = (
            rest[: space + len(each)] for each in self._special if rest.startswith(each, space)
        )
        return max([usual, *marks], key=len)

    def _apply(self, messages: list[Message], options: dict[str, Any], **how: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._text, **options, **how
            )
        except Exception as error:  # a template may raise anything
            raise RowError(
                f"is refused by the chat template ({type(error).__name__}: {error}). Mend it, or "
                "set data.train.template."
            ) from error
