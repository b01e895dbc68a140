"""Keep a batch's padding out of each example's result."""

import contextlib
import functools
import inspect
import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hvdtrain.modes import eval_mode
from hvdtrain.recipes.huggingface import tokens
from hvdtrain.recipes.huggingface.library import IGNORED

log = logging.getLogger(__name__)

Batch = dict[str, Any]
# Some rows of a batch: their numbers (none for all of them), and the batch that they make.
Group = tuple[list[int], Batch]

_PER_TOKEN = (
    *("input_ids", "attention_mask", "token_type_ids", "position_ids", "global_attention_mask"),
)
# These see padding in ways that depend on the row, so that a trial on one row may miss it.
_SEE_PADDING = ("canine", "funnel", "mobilebert")
_SPANS = ("start_positions", "end_positions")
_KNOWN = {*_PER_TOKEN, *_SPANS, "labels", "decoder_input_ids", "decoder_attention_mask"}


class Padding:
    """Puts a batch of text in the form in which the model treats each row as it would alone.

    For most models that is padding on the right, with the model's own pad id. Those that see
    padding through the mask, by a convolution for one, get rows of equal length together.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config.get_text_config()
        # No later pass would read a cache, and with one each layer would be compiled by itself.
        caches = "use_cache" in inspect.signature(model.forward).parameters
        self._run = functools.partial(model, use_cache=False) if caches else model
        name = type(model).__name__
        self._pools = name.endswith(
            ("SequenceClassification", "MultipleChoice", "SentencePrediction")
        )
        self._per_token: tuple[str, ...] = _PER_TOKEN
        if not (self._pools or model.config.is_encoder_decoder) or "TokenClassification" in name:
            self._per_token += ("labels",)
        # XLNet's classifier reads the last position, and its positions are relative.
        self._on_the_left = model.config.model_type == "xlnet"
        pad = getattr(self._config, "pad_token_id", None)
        rows = tokens.embedding_rows(model) or math.inf
        self._pad = pad if pad is not None and 0 <= pad < rows else None
        self._is_seen: bool | None = False if _is_causal(model) else None
        self._warned = False
        if self._pools and self._pad is None:  # for batches that have no mask
            self._config.pad_token_id = _first(getattr(self._config, "eos_token_id", None))

    def groups(self, batch: Mapping[str, Any], unpadded: bool = False) -> list[Group]:
        """Return the batch as one group if padding does no harm, and otherwise by length."""
        if not self._is_text(batch):
            self._warn_if_on_the_left(batch)
            return [([], dict(batch))]
        batch = self._on_the_right(batch)
        lengths = _lengths(batch["attention_mask"])
        if batch["input_ids"].dim() == 2 and (unpadded or self._sees_padding(batch, lengths)):
            return self._by_length(batch, lengths.tolist())
        return [([], self._as_the_model_wants(batch, lengths))]

    def forward(self, batch: Batch) -> Any:
        """Run the model on one of the `groups`."""
        if not self._is_text(batch):
            return self._run(**batch)
        if self._pools and self._pad is None:
            # A decoder pools the last token that is not its pad id, so no row may end in that.
            ends = (_lengths(batch["attention_mask"]) - 1).clamp(min=0)[..., None]
            return self._padded_with(_unused(batch["input_ids"].gather(-1, ends)), batch)
        return self._run(**_filled(batch, self._pad or 0))

    def give_pad_id(self, tokenizer: Any) -> None:
        """Before an export, let a classifier that had no pad id take the tokenizer's batches."""
        if self._pools and self._pad is None:
            pad = _first([tokenizer.pad_token_id, tokenizer.eos_token_id])
            ends_every_row = tokenizer("a")["input_ids"][-1:] == [pad]
            self._config.pad_token_id = None if ends_every_row else pad

    def _is_text(self, batch: Mapping[str, Any]) -> bool:
        """Is it known of every entry whether it moves with the tokens?"""
        known = {"input_ids", "attention_mask"} <= set(batch) <= _KNOWN
        if not (known and all(map(torch.is_tensor, batch.values()))):
            return False
        return len({batch[key].shape for key in self._per_token if key in batch}) == 1

    def _on_the_right(self, batch: Mapping[str, Any]) -> Batch:
        mask = batch["attention_mask"]
        leading = _leading(mask != 0)
        moved = self._shifted(batch, leading)
        if "labels" in moved and "labels" in self._per_token:
            padding = _columns(mask) >= _lengths(moved["attention_mask"])[..., None]
            moved["labels"] = moved["labels"].masked_fill(padding, IGNORED)
        elif "labels" in moved and self._model.can_generate():
            decoder = [key for key in moved if key.startswith("decoder_")]
            if "decoder_attention_mask" in moved:
                leading = _leading(moved["decoder_attention_mask"] != 0)
                moved |= {key: _rolled(moved[key], leading) for key in ("labels", *decoder)}
            elif not decoder:
                moved["labels"] = _rolled(moved["labels"], _leading(moved["labels"] != IGNORED))
        return moved

    def _as_the_model_wants(self, batch: Batch, lengths: Tensor) -> Batch:
        width = batch["input_ids"].shape[-1]
        return self._shifted(batch, lengths - width) if self._on_the_left else batch

    def _shifted(self, batch: Mapping[str, Any], steps: Tensor) -> Batch:
        return {
            **batch,
            **{k: _rolled(batch[k], steps) for k in self._per_token if k in batch},
            **{k: batch[k] - steps.view_as(batch[k]) for k in _SPANS if k in batch},
        }

    def _by_length(self, batch: Batch, lengths: list[int]) -> list[Group]:
        groups = []
        for length in sorted(set(lengths)):
            rows = [row for row, each in enumerate(lengths) if each == length]
            part = {key: value[rows] for key, value in batch.items()}
            cut = {k: part[k][:, :length].contiguous() for k in self._per_token if k in part}
            groups.append((rows, part | cut))
        return groups

    def _sees_padding(self, batch: Batch, lengths: Tensor) -> bool:
        """Ask the model, at the first batch that has padding."""
        if self._is_seen is None and lengths.min() < batch["input_ids"].shape[1]:
            row = [int(lengths.argmin())]
            shortest = {key: value[row] for key, value in batch.items()}
            self._is_seen = self._config.model_type in _SEE_PADDING or self._padding_matters(
                self._as_the_model_wants(shortest, lengths[row])
            )
            if self._is_seen:
                log.info(
                    f"{type(self._model).__name__} sees padding despite the attention mask, so "
                    "only examples of equal length run together. That is slower."
                )
        return bool(self._is_seen)

    def _padding_matters(self, row: Batch) -> bool:
        # Two pad ids at one shape, unlike two widths, agree to the bit in any precision.
        one = _unused(row["input_ids"][row["attention_mask"] != 0][-1:])
        other = _unused(row["input_ids"][row["attention_mask"] != 0][-1:], but=one)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), eval_mode(self._model):
            a, b = (self._padded_with(pad, row).get("logits") for pad in (one, other))
        if a is None:  # question answering, whose softmax runs over the padding too
            return True
        if "labels" in self._per_token and a.dim() == 3:
            a, b = (
                each[:, : row["input_ids"].shape[1]][row["attention_mask"] != 0] for each in (a, b)
            )
        return not torch.equal(a, b)

    def _padded_with(self, pad: int, batch: Batch) -> Any:
        with _pad_id(self._config, pad) if self._pools else contextlib.nullcontext():
            return self._run(**_filled(batch, pad))

    def _warn_if_on_the_left(self, batch: Mapping[str, Any]) -> None:
        mask = batch.get("attention_mask")
        if self._warned or not torch.is_tensor(mask) or mask.dim() != 2:
            return
        if not self._on_the_left and not mask[:, 0].all():
            self._warned = True
            log.warning(
                f"A batch with {', '.join(batch)} is padded on the left, so "
                "an example's result may depend on its neighbours. Pad it on the right."
            )


@contextlib.contextmanager
def _pad_id(config: Any, pad: int) -> Iterator[None]:
    before, config.pad_token_id = getattr(config, "pad_token_id", None), pad
    try:
        yield
    finally:
        config.pad_token_id = before


def _is_causal(model: Any) -> bool:
    """If so, no token sees the padding after it."""
    if model.config.is_encoder_decoder or type(model).__name__.endswith("QuestionAnswering"):
        return False
    flags = {layer.is_causal for layer in model.modules() if hasattr(layer, "is_causal")}
    return model.can_generate() or flags == {True}


def _filled(batch: Batch, pad: int) -> Batch:
    real = batch["attention_mask"] != 0
    columns = _columns(real)
    padding = (columns < _leading(real)[..., None]) | (columns >= _lengths(real)[..., None])
    return {**batch, "input_ids": batch["input_ids"].masked_fill(padding, pad)}


def _columns(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[-1], device=rows.device)


def _leading(real: Tensor) -> Tensor:
    return real.int().argmax(-1)


def _lengths(mask: Tensor) -> Tensor:
    """Count up to each row's last real token: a hole in the mask is the user's, and stays."""
    return mask.shape[-1] - _leading((mask != 0).flip(-1))


def _rolled(rows: Tensor, steps: Tensor) -> Tensor:
    """Move each row left by its own number of steps."""
    return rows.gather(-1, (_columns(rows) + steps[..., None]) % rows.shape[-1])


def _unused(ids: Tensor, but: int | None = None) -> int:
    taken = {*ids.flatten().tolist(), but}
    return next(number for number in itertools.count() if number not in taken)


def _first(ids: Any) -> int | None:
    return next((n for n in ids if n is not None), None) if isinstance(ids, list) else ids
