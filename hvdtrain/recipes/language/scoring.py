"""Each target's log-probability, without ever holding all of a microbatch's logits."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hvdtrain import UsageError
from hvdtrain.data.transfer import to_device
from hvdtrain.modes import eval_mode
from hvdtrain.recipes.language import attention
from hvdtrain.recipes.language.batches import Example, TokenBatch, collate

log = logging.getLogger(__name__)

# How many tokens have logits at a time.
CHUNK = 512
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")


class Scorer:
    """Runs the model up to its output layer, and that layer on the scored places alone.

    The first batch is preceded by a trial of whether this model allows that, and packing.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config.get_text_config()
        self._has_spans = attention.use_spans(model)
        self._is_separable: bool | None = None
        self._packs = False

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, Tensor | None]:
        """Return the log-probabilities, and the weighted loss of a router if the model has one."""
        self._prepare(batch)
        with contextlib.ExitStack() as stack:
            seen = stack.enter_context(self._stopping_at_head()) if self._is_separable else []
            output = self._forward(batch)
        log_probs = self._chunked(seen[0] if seen else output.logits, batch)
        balance = output.get("aux_loss")
        weight = getattr(self._config, "router_aux_loss_coef", 0)
        return log_probs, balance * weight if torch.is_tensor(balance) else None

    @torch.compiler.disable
    def _chunked(self, states: Tensor, batch: TokenBatch) -> Tensor:
        rows = states.flatten(0, 1).index_select(0, batch.scored)
        *chunks, last = zip(rows.split(CHUNK), batch.targets.split(CHUNK), strict=True)
        # Backward computes a chunk's logits again. It starts with the last, so that is kept.
        parts = [
            checkpoint(self._log_probs, *chunk, use_reentrant=False)
            if torch.is_grad_enabled()
            else self._log_probs(*chunk)
            for chunk in chunks
        ]
        return torch.cat([*parts, self._log_probs(*last)])

    def _log_probs(self, rows: Tensor, targets: Tensor) -> Tensor:
        logits = self._logits(rows) if self._is_separable else rows
        return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")

    def _logits(self, rows: Tensor) -> Tensor:
        """Some families scale or cap the output layer's result."""
        logits, config = self._model.get_output_embeddings()(rows), self._config
        scale = (getattr(config, "logit_scale", 1) or 1) / (
            getattr(config, "logits_scaling", 1) or 1
        )
        logits = logits if scale == 1 else logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def _forward(self, batch: TokenBatch) -> Any:
        ids, inputs = batch.input_ids, dict[str, Any]()
        if batch.position_ids is not None and len(batch.lengths) > 1:
            inputs["position_ids"] = batch.position_ids
            if self._has_spans and not torch.compiler.is_compiling():
                inputs["packed_spans"] = attention.spans_of(batch.lengths, self._config, ids.device)
        elif getattr(self._config, "output_router_logits", False):
            # Nothing attends to padding on the right, but a router's loss would count it.
            lengths = torch.tensor(batch.lengths, device=ids.device)
            inputs["attention_mask"] = (
                torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
            )
        # With a cache, transformers does not look for packed sequences.
        return self._model(input_ids=ids, use_cache=False, **inputs)

    @contextlib.contextmanager
    def _stopping_at_head(self) -> Iterator[list[Tensor]]:
        """Give the output layer's input, of which that layer then gets only the first place."""
        seen: list[Tensor] = []

        def take(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            seen.append(inputs[0])
            return inputs[0][:, :1]

        with self._model.get_output_embeddings().register_forward_pre_hook(take):
            yield seen

    @torch.compiler.disable
    def _prepare(self, batch: TokenBatch) -> None:
        tests_packing = batch.position_ids is not None and not self._packs
        if self._is_separable is not None and not tests_packing:
            return
        device = batch.input_ids.device
        with torch.no_grad(), eval_mode(self._model):
            self._is_separable = self._test_head(self._trial(device, 1))
            if tests_packing and not self._test_packing(device):
                raise UsageError(
                    f"{type(self._model).__name__} lets one example of a packed row see another, "
                    "as recurrent layers do. Set data.train.pack=false."
                )
        self._packs |= tests_packing
        torch.clear_autocast_cache()  # its copies of the weights have no gradient

    def _trial(self, device: torch.device, *firsts: int) -> TokenBatch:
        """Return a packed batch with a short sequence from each of those tokens."""
        rows = self._model.get_input_embeddings().weight.shape[0]
        sequences = [~((first + np.arange(5, dtype=np.int32)) % rows) for first in firsts]
        return to_device(collate([Example(0, sequences)], pack=True), device)

    def _test_head(self, batch: TokenBatch) -> bool:
        own, fits = self._forward(batch).logits.float(), False
        if self._model.get_output_embeddings() is not None:
            with self._stopping_at_head() as seen:
                self._forward(batch)
            if len(seen) == 1 and seen[0].dim() == 3:
                ours = self._logits(seen[0]).float()
                fits = ours.shape == own.shape and _distance(ours, own) < self._rounding(batch)
        if not fits and self._is_separable is None:
            log.warning(
                f"{type(self._model).__name__} changes its logits after the output layer, so they "
                "cannot be computed in chunks, and all are held at once. That needs more memory."
            )
        return fits

    def _test_packing(self, device: torch.device) -> bool:
        kinds = set(getattr(self._config, "layer_types", None) or ())
        if getattr(self._model, "_is_stateful", False) or kinds.difference(_ATTENTION_LAYERS):
            return False
        # A leak shows on any tokens. Special and rare ones may amplify rounding tenfold.
        rows = self._model.get_input_embeddings().weight.shape[0]
        return any(self._keeps_apart(device, rows // part) for part in (50, 10, 3))

    def _keeps_apart(self, device: torch.device, first: int) -> bool:
        trials = [self._trial(device, *before, first) for before in ((), [first + 4], [first + 8])]
        alone, beside, other = (self._forward(each).logits[0, -4:].float() for each in trials)
        # At one shape the two agree to the bit, unless experts get other numbers of tokens.
        has_experts = any("expert" in name for name, _ in self._model.named_parameters())
        rounding = self._rounding(trials[0])
        is_apart = _distance(beside, other) <= (rounding if has_experts else 1e-6)
        return is_apart and _distance(beside, alone) < max(4 * rounding, 1e-2)

    def _rounding(self, batch: TokenBatch) -> float:
        is_half = self._model.get_input_embeddings().weight.element_size() < 4
        return 3e-2 if is_half or torch.is_autocast_enabled(batch.input_ids.device.type) else 1e-4


def _distance(one: Tensor, other: Tensor) -> float:
    """Weights that have diverged give no verdict, and are reported as that."""
    return float(((one - other).norm() / other.norm()).nan_to_num(0, 0))
