"""The forms that chats and preferences come in, turned into messages or plain text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from hvdtrain.recipes.huggingface.rows import CHAT_COLUMNS
from hvdtrain.text import some

Message = dict[str, Any]

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_OTHER_PROMPTS = {"question", "instruction", "query"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "environment")
# ShareGPT's names, and others that are common.
_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
# Arguments of apply_chat_template itself. A data file must not bring a template to run.
_RESERVED = {"chat_template", "tokenize", "add_generation_prompt", "continue_final_message"}


class RowError(Exception):
    """Its text goes on from the row's place."""


@dataclass
class Conversation:
    """The assistant's turns from `first` on are trained. `options` go to the chat template."""

    messages: list[Message]
    first: int = 0
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Continuation:
    """Text that goes through no template. Only the completion is trained."""

    prompt: str
    completion: str


@dataclass
class Tokenized:
    ids: list[int]
    is_trained: list[bool]


Form = Conversation | Continuation | Tokenized


def supervised(row: dict[str, Any]) -> Form:
    row = _present(row)
    if "input_ids" in row:
        return _tokenized(row)
    if "prompt" in row and "completion" in row:
        return _completed(row, row["prompt"], row["completion"], "completion")
    if column := next((name for name in CHAT_COLUMNS if name in row), None):
        return Conversation(_with_system(row, _messages(row[column], column)), 0, _options(row))
    if "text" in row:
        return Continuation("", _text(row["text"], "text"))
    hint = " For preferences, use experiment=dpo." * ("chosen" in row)
    raise RowError(
        f"has {some(row) or 'no values'}, but needs messages, or prompt and completion, or text. "
        f"Rename its columns, or remove it.{hint}"
    )


def preference(row: dict[str, Any]) -> list[Form]:
    row, names = _present(row), ("chosen", "rejected")
    if not all(name in row for name in names):
        raise RowError(
            f"has {some(row) or 'no values'}, but needs chosen and rejected, and may have prompt. "
            "Rename its columns, or remove it."
        )
    prompt, answers = row.get("prompt"), [row[name] for name in names]
    if all(isinstance(each, list) for each in answers):
        answers = [_messages(row[name], name) for name in names]
        # Each answer may repeat the prompt, which is then what the two have in common.
        asks = all(each[0]["role"] in ("system", "developer", "user") for each in answers)
        is_other = isinstance(prompt, list) and _messages(prompt, "prompt")[0] != answers[0][0]
        prompt = None if asks and not is_other else prompt
    else:
        answers = [_text(row[name], name) for name in names]
    if prompt is None:
        shared = shared_length(*answers)
        shared -= answers[0][shared - 1 : shared] == " "  # a space belongs to the word after it
        if not shared or (isinstance(answers[0], str) and _OTHER_PROMPTS.intersection(row)):
            raise RowError(
                f"has no prompt, and its answers do not start with one. Its columns are {some(row)}"
                "; rename the one that has the prompt."
            )
        prompt, answers = answers[0][:shared], [each[shared:] for each in answers]
    return [_completed(row, prompt, *each) for each in zip(answers, names, strict=True)]


def prompt_of(row: dict[str, Any], as_chat: bool) -> Conversation | str:
    """Return what comes before the row's last answer."""
    row = _present(row)
    if (column := next((n for n in (*CHAT_COLUMNS, "prompt", "text") if n in row), None)) is None:
        raise RowError(f"has {some(row) or 'no values'}, but needs messages, prompt or text.")
    value = _decoded(row[column], column) if column in CHAT_COLUMNS else row[column]
    if not isinstance(value, list) and not as_chat:
        return _text(value, column)
    messages = _with_system(row, _as_messages(value, column, "user"))
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    return Conversation(messages, 0, _options(row))


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of what both start with."""
    unlike = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unlike, min(len(one), len(other)))


def _present(row: dict[str, Any]) -> dict[str, Any]:
    """A table gives every row each column that any row has."""
    row = {str(name).strip().lower(): value for name, value in row.items() if value is not None}
    # A CSV file has its messages as JSON text. An answer to a plain prompt may look like that too.
    first = row.get("prompt", row.get("chosen"))
    if isinstance(first, str) and _MESSAGES_AS_TEXT.match(first):
        for name in row.keys() & {"prompt", "completion", "chosen", "rejected"}:
            is_json = isinstance(row[name], str) and _MESSAGES_AS_TEXT.match(row[name])
            row[name] = _decoded(row[name], name) if is_json else row[name]
    return row


def _completed(row: dict[str, Any], prompt: Any, completion: Any, column: str) -> Form:
    if not (isinstance(prompt, list) or isinstance(completion, list)):
        if row.get("system"):
            raise RowError(
                "has a system message, but a prompt of plain text gets no chat template. Write its "
                "prompt as a list of messages."
            )
        return Continuation(_text(prompt, "prompt"), _text(completion, column))
    before = _with_system(row, _as_messages(prompt, "prompt", "user") if prompt != [] else [])
    after = _as_messages(completion, column, "assistant") if completion != [] else []
    return Conversation(before + after, len(before), _options(row))


def _as_messages(value: Any, column: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return _messages(value, column)
    return [{"role": role, "content": _text(value, column)}]


def _messages(value: Any, column: str) -> list[Message]:
    value = _decoded(value, column)
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise RowError(
            f"needs a list of objects with role and content in {column!r}. Correct or remove that "
            "row."
        )
    return [_message({k: v for k, v in each.items() if v is not None}, column) for each in value]


def _message(given: Message, column: str) -> Message:
    role = str(given.pop("role", None) or given.pop("from", "")).strip().lower()
    if (role := _ALIASES.get(role, role)) not in _ROLES:
        raise RowError(
            f"has a message whose role is {role!r} in {column!r}. Use system, user, assistant or "
            "tool."
        )
    content = given.pop("content") if "content" in given else given.pop("value", None)
    if content is None and not given.get("tool_calls"):
        raise RowError(
            f"has a message of the {role} with no content in {column!r}. Correct or remove that "
            "row."
        )
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise RowError(
                f"has content other than text in {column!r}, such as an image. Only text can be "
                "trained on, so remove it."
            )
        content = "".join(_text(part["text"], column) for part in content)
    # OpenAI's files mark turns that are only context so.
    if given.get("weight", 1) not in (0, 1):
        raise RowError(f"has a message with the weight {given['weight']!r}. Use 0 or 1.")
    if calls := given.get("tool_calls"):
        given["tool_calls"] = [_call(each, column) for each in _decoded(calls, column)]
    return {"role": role, "content": _text("" if content is None else content, column), **given}


def _call(call: Any, column: str) -> Any:
    """OpenAI's files have the arguments as JSON text, which a template would quote again."""
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("arguments"), str)):
        return call
    return {
        **call,
        "function": {**function, "arguments": _decoded(function["arguments"] or "{}", column)},
    }


def _with_system(row: dict[str, Any], messages: list[Message]) -> list[Message]:
    """ShareGPT keeps the system's message in a column of its own."""
    if not row.get("system") or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": _text(row["system"], "system")}, *messages]


def _options(row: dict[str, Any]) -> dict[str, Any]:
    options = _decoded(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, dict) or _RESERVED.intersection(options):
        raise RowError(
            "needs an object of the template's own variables in chat_template_kwargs, with none "
            f"of {', '.join(sorted(_RESERVED))}."
        )
    tools = _decoded(row.get("tools") or [], "tools")
    return {**options, "tools": tools} if tools else options


def _decoded(value: Any, column: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RowError(
            f"has text that is not JSON in {column!r} ({error}). Correct or remove that row."
        ) from error


def _text(value: Any, column: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise RowError(
            f"has a {type(value).__name__} in {column!r}, but needs text there. Correct or remove "
            "that row."
        )
    return checked_text(str(value))


def checked_text(text: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise RowError("has half of a character, such as \\ud83d alone. Remove it.") from error
    return text


def _tokenized(row: dict[str, Any]) -> Tokenized:
    ids = row["input_ids"]
    masks = ("attention_mask", "completion_mask", "assistant_masks")
    for name in ("input_ids", "labels", *masks):
        values = row.get(name, ids)
        if not (isinstance(values, list) and len(values) == len(ids)) or not all(
            isinstance(each, int) for each in values
        ):
            raise RowError(
                f"needs a whole number for each token in {name!r}. Correct or remove that row."
            )
    labels, real = row.get("labels", ids), row.get("attention_mask", [1] * len(ids))
    if any(label not in (token, -100) for token, label in zip(ids, labels, strict=True)):
        raise RowError("has labels that are neither its input_ids nor -100. Do not shift them.")
    marks = zip(labels, *(row[name] for name in masks if name in row), strict=True)
    trained = [label != -100 and all(flags) for label, *flags in marks]
    return Tokenized(list(compress(ids, real)), list(compress(trained, real)))
