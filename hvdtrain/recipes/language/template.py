"""Put a chat through the model's template, and find the assistant's turns in the result."""

import datetime
import json
import re
from functools import cached_property
from itertools import compress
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
        if turns == answers and _MARKS_TURNS.search(self._text):
            marked = self._apply(
                messages, options, return_dict=True, return_assistant_tokens_mask=True
            )
            ids, trained = marked["input_ids"], list(map(bool, marked["assistant_masks"]))
            for turn in (n for n in turns if messages[n].get("tool_calls")):
                _require_answer(messages, turn, self._tokenizer.decode([*compress(ids, trained)]))
            return ids, trained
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
        try:
            ids = self._tokenizer(self._closing, add_special_tokens=False)["input_ids"]
        except RowError:  # the template needs more than a question and an answer
            return None
        return next((each for each in ids if each in self._special.values()), None)

    @cached_property
    def _special(self) -> dict[str, int]:
        return self._tokenizer.get_added_vocab()

    @cached_property
    def _closing(self) -> str:
        """What follows the last answer of a chat."""
        chat = [_QUESTION, {"role": "assistant", "content": _STAND_IN}]
        return self.render(chat, {}).partition(_STAND_IN)[2]

    @cached_property
    def _inner_closing(self) -> str:
        """What closes an answer that is not the last."""
        chat = [_QUESTION, {"role": "assistant", "content": _STAND_IN}, _QUESTION]
        return self._ending(self.render(chat, {}).partition(_STAND_IN)[2]).strip()

    def _span(self, chat: Conversation, turn: int, whole: str) -> Span:
        """An answer is what the template adds to the prompt that would ask for it."""
        messages, options = chat.messages, chat.options
        prompt = self.render(messages[:turn], options, ask=True) if turn else None
        asked = len(prompt) if prompt is not None and whole.startswith(prompt) else None
        is_last = turn == len(messages) - 1
        so_far = whole if is_last else self.render(messages[: turn + 1], options)
        if asked is not None and whole.startswith(so_far):
            start, end = asked, len(so_far)
        else:  # the template rewrites earlier turns
            find = self._of_calls if messages[turn].get("tool_calls") else self._of_content
            start, end = find(chat, turn, whole)
            start = start if asked is None else min(start, asked)
        _require_answer(messages, turn, whole[start:end])
        return start, end

    def _of_content(self, chat: Conversation, turn: int, whole: str) -> Span:
        before, found, after = self._with_stand_in(chat, turn).partition(_STAND_IN)
        if not (found and whole.endswith(after)):
            return 0, 0
        return shared_length(before, whole), len(whole) - len(after) + len(self._ending(after))

    def _of_calls(self, chat: Conversation, turn: int, whole: str) -> Span:
        plain = [*chat.messages[:turn], {"role": "assistant", "content": _STAND_IN}]
        start = shared_length(self.render(plain, chat.options), whole)
        if turn == len(chat.messages) - 1:
            return start, len(whole)
        following = shared_length(self._with_stand_in(chat, turn + 1), whole)
        end = whole.find(self._inner_closing, start, following)
        return (start, end + len(self._ending(whole[end:]))) if end > start else (0, 0)

    def _with_stand_in(self, chat: Conversation, turn: int) -> str:
        messages = list(chat.messages)
        messages[turn] = {**messages[turn], "content": _STAND_IN}
        return self.render(messages, chat.options)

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
                f"is refused by the chat template ({type(error).__name__}: {error}). Correct that "
                "row, or set data.train.template."
            ) from error


def _require_answer(messages: list[Message], turn: int, text: str) -> None:
    """Look for its tools' names, or its last word. A template may drop its thoughts."""
    calls = [call for call in messages[turn].get("tool_calls") or () if isinstance(call, dict)]
    words = [str(call.get("function", call).get("name", "")) for call in calls]
    said = messages[turn]["content"].rpartition("</think>")[2]
    if not (text and all(word in text for word in words or re.findall("[A-Za-z0-9]+", said)[-1:])):
        raise RowError(
            f"has {'a tool call' if calls else 'an answer'} (message {turn + 1}) that cannot be "
            "found in what the chat template writes. Set data.train.template to one that has it, "
            "within {% generation %}."
        )
