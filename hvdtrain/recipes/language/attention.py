"""Attention over a packed row in short spans, so that its cost is not the row's length squared."""

import functools
from typing import Any

import torch
from torch import Tensor

from hvdtrain.recipes.huggingface import library

_NAME = "hvdtrain_packed_sdpa"
# Neighbours share one masked call up to this many tokens. A call costs a GPU more than a CPU.
_SHARED = {"cpu": 128, "cuda": 1024}

# A stretch of the row: its length, and whether it needs the mask.
Span = tuple[int, bool]


def use_spans(model: Any) -> bool:
    """Switch a model from transformers' `sdpa` to ours, which is the same without spans."""
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return False
    transformers = library.transformers()
    # Looked up here, since that would split a compiled block's graph.
    whole = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register(_NAME, functools.partial(_attention, whole))
    transformers.AttentionMaskInterface.register(_NAME, transformers.masking_utils.sdpa_mask)
    model.set_attn_implementation(_NAME)
    return model.config._attn_implementation == _NAME


def spans_of(lengths: list[int], config: Any, device: torch.device) -> tuple[Span, ...]:
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    window = min(filter(None, windows), default=sum(lengths))
    spans: list[Span] = []
    for length in lengths:
        if spans and spans[-1][0] + length <= _SHARED.get(device.type, 0):
            spans[-1] = spans[-1][0] + length, True
        else:
            spans.append((length, length > window))
    return tuple(spans)


def _attention(
    whole: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' mask already keeps the sequences apart. Only its diagonal blocks are needed."""
    spans, mask = options.pop("packed_spans", ()), attention_mask
    if torch.compiler.is_compiling():  # each batch has other spans, and would need its own graph
        spans = ()
    if len(spans) < 2 or mask is None or mask.dtype != torch.bool or "position_bias" in options:
        return whole(module, query, key, value, mask, **options)
    outputs, start = [], 0
    pieces = (each.split([length for length, _ in spans], 2) for each in (query, key, value))
    for (length, is_masked), *piece in zip(spans, *pieces, strict=True):
        own = mask[..., start : start + length, start : start + length] if is_masked else None
        outputs.append(whole(module, *piece, own, **options)[0])
        start += length
    return torch.cat(outputs, 1), None
