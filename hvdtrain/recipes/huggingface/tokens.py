"""Tokenizers, and the limits that a model's embeddings set on ids and lengths."""

import hashlib
import logging
import re
from collections.abc import Mapping
from typing import Any

import torch

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import library
from hvdtrain.text import plural

log = logging.getLogger(__name__)

_POSITION_TABLE = re.compile(r"(^|\.)(wpe|pos_encoding|\w*position\w*)(\.weight)?$")


def load_tokenizer(name: str, **options: Any) -> Any:
    """Return the tokenizer as it was saved."""
    tokenizer = library.pretrained(library.transformers().AutoTokenizer, name, **options)
    # Given a folder with a model alone, transformers makes a tokenizer that knows no word.
    special = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab(), "▁"}
    if len(tokenizer) <= len(special) and set(tokenizer.get_vocab()) <= special:
        raise UsageError(
            f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained, or name "
            "one in data.train.tokenizer."
        )
    return tokenizer


def tokenizer_if_present(name: str, **options: Any) -> Any:
    try:
        return load_tokenizer(name, **options)
    except UsageError:
        return None


def padding_on_the_right(tokenizer: Any) -> Any:
    """Change how a tokenizer pads, so that every token keeps the position that it has alone."""
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:  # the mask hides it, so any token will do
        spare = [tokenizer.eos_token, *tokenizer.all_special_tokens]
        tokenizer.pad_token = next(filter(None, spare), tokenizer.convert_ids_to_tokens(0))
    if "attention_mask" not in tokenizer.model_input_names:
        tokenizer.model_input_names = [*tokenizer.model_input_names, "attention_mask"]
    return tokenizer


def encode(
    tokenizer: Any, texts: list[str], side: str = "text", most: int | None = None
) -> list[list[int]]:
    """Tokenize, and cut to `most`. A start or end token in the text is not added a second time."""
    added = tokenizer(**{side: ""})["input_ids"]
    start = [t for t in added[:1] if t in (tokenizer.bos_token_id, tokenizer.cls_token_id)]
    end = [t for t in added[-1:] if t in (tokenizer.eos_token_id, tokenizer.sep_token_id)]
    options = {"truncation": True, "max_length": most} if most else {"verbose": False}
    rows = tokenizer(**{side: texts}, **options)["input_ids"] if texts else []
    rows = [ids[1:] if ids[:2] == 2 * start else ids for ids in rows]
    return [ids[:-1] if ids[-2:] == 2 * end else ids for ids in rows]


def token_types(tokenizer: Any) -> dict[int, int]:
    """Return the token type of each id whose type is not 0, as of XLNet's and Funnel's <cls>."""
    empty = tokenizer("")
    pairs = zip(empty["input_ids"], empty.get("token_type_ids", ()), strict=False)
    return {token: kind for token, kind in pairs if kind}


def model_inputs(ids: list[int], types: dict[int, int]) -> dict[str, Any]:
    typed = {"token_type_ids": [types.get(token, 0) for token in ids]} if types else {}
    return {"input_ids": ids, **typed}


def id_count(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def special_ids(tokenizer: Any) -> dict[str, int | None]:
    """Return them as a model's config names them."""
    return {
        key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")
    }


def digest(tokenizer: Any) -> str:
    """Tell tokenizers apart, wherever they are saved."""
    sample = tokenizer(" Aé, 12\n", verbose=False)["input_ids"]
    return hashlib.sha256(
        ascii((sorted(tokenizer.get_vocab().items()), sample)).encode()
    ).hexdigest()


def embedding_rows(model: Any) -> int | None:
    if model.main_input_name != "input_ids":
        return None
    try:
        return getattr(model.get_input_embeddings(), "num_embeddings", None)
    except NotImplementedError:  # it hashes characters
        return None


def grow_embeddings(model: Any, ids: int, name: str) -> None:
    """Give tokens that were added to the tokenizer alone an embedding each."""
    rows = embedding_rows(model)
    if rows and ids > rows:
        model.resize_token_embeddings(ids)
        model._pretrained_rows = rows
        log.warning(
            f"The tokenizer has {plural(ids - rows, 'token')} that {name} lacks, so its "
            f"embeddings are resized from {rows:,} to {ids:,} rows."
        )


def fit_embeddings_to(model: Any, weights: Mapping[str, Any]) -> None:
    """Undo `grow_embeddings` for the weights of a run that trained without the added tokens."""
    if rows := embedding_rows(model):
        table = model.get_input_embeddings().weight
        name = next(name for name, value in model.named_parameters() if value is table)
        if name in weights and len(weights[name]) == getattr(model, "_pretrained_rows", 0) < rows:
            model.resize_token_embeddings(len(weights[name]))


def positions(model: Any) -> int | None:
    """Return the most tokens that a model takes, or None if it has no table of positions."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    for name, table in (*model.named_parameters(), *model.named_buffers()):
        if most and _POSITION_TABLE.search(name) and table.dim() == 2 and len(table) >= most:
            # RoBERTa and its like count positions from the one after the pad token's id.
            pad = getattr(model.get_submodule(name.rpartition(".")[0]), "padding_idx", None)
            return most if pad is None else min(most, len(table) - pad - 1)
    return None


def positions_of(config: Any) -> int | None:
    """Return `positions` for the model of a config, without its weights."""
    transformers = library.transformers()
    if type(config) not in transformers.MODEL_MAPPING:
        return None
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return positions(transformers.AutoModel.from_config(config))


def length_limit(tokenizer: Any, model_positions: int | None) -> int:
    return min(filter(None, [tokenizer.model_max_length, model_positions]))


def check_length(batch: Mapping[str, Any], most: int | None, generates: bool, name: str) -> None:
    """On a GPU, the model's own IndexError would be an assertion that names nothing."""
    if most and "position_ids" not in batch:  # packed rows count from 0 several times
        rows = [batch.get("input_ids"), batch.get("labels") if generates else None]
        longest = max((r.shape[-1] for r in rows if torch.is_tensor(r) and r.dim() > 1), default=0)
        if longest > most:
            raise UsageError(
                f"A batch has rows of {longest:,} tokens, but {name} has {most:,} positions. Cut "
                f"the text; with data=text, set data.train.max_length={most}."
            )
