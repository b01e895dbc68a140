"""Direct preference optimization (Rafailov et al. 2023)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from hvdtrain import Task, UsageError
from hvdtrain.modes import eval_mode
from hvdtrain.recipes.language.batches import TokenBatch
from hvdtrain.recipes.language.model import LanguageModel
from hvdtrain.recipes.settings import check_choice, check_positive, is_number, require


class DPO(LanguageModel):
    """The loss is -log sigmoid(beta * (chosen's log-ratio to the reference - rejected's)).

    `reference` is `once`, for the starting weights, run over the data before step 1. Or it is
    `base`, for the model without its adapter, run in each step. That is the default with `lora`.
    """

    def __init__(
        self,
        name: str,
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        reference: str | None = None,
        kind: str = "causal_lm",
        options: Mapping[str, Any] | None = None,
        checkpointing: bool = False,
        generation: Mapping[str, Any] | None = None,
        freeze: Sequence[str] = (),
        groups: Sequence[Mapping[str, Any]] = (),
        lora: Mapping[str, Any] | None = None,
        save_frozen: bool = False,
        dropout: float | None = 0.0,
        samples: int = 0,
        text_data: Mapping[str, Any] | None = None,
        chat: Mapping[str, Any] | None = None,
    ) -> None:
        check_positive("model.beta", beta)
        is_share = is_number(label_smoothing) and 0 <= label_smoothing < 0.5
        require(is_share, "model.label_smoothing", label_smoothing, "at least 0 and below 0.5")
        if reference is not None:
            check_choice("model.reference", reference, ("once", "base"))
        usual = name, kind, options, checkpointing, generation, freeze, groups, lora, None
        super().__init__(*usual, save_frozen, dropout, samples, text_data, chat)
        self._beta, self._smoothing = beta, label_smoothing
        has_base = self._adapter is not None and self._adapter.leaves_base_alone
        if reference == "base" and not has_base:
            raise UsageError(
                "model.reference=base needs an adapter that leaves the base model unchanged. Set "
                "model.lora, with its default bias and init_lora_weights, or set "
                "model.reference=once."
            )
        if reference == "once" or not has_base:
            self.reference_rows = self._pair_log_probs

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        batch, reference = batch if isinstance(batch, tuple) else (batch, None)
        if reference is None:
            reference = self._of_base(batch)
        chosen, rejected = (self._beta * (self._pair_log_probs(batch) - reference)).unbind(1)
        margins = chosen - rejected
        self.log("reward_accuracy", (margins > 0).sum())
        self.log("reward_chosen", chosen.sum())
        self.log("reward_rejected", rejected.sum())
        losses = torch.lerp(-logsigmoid(margins), -logsigmoid(-margins), self._smoothing)
        return losses.sum(), len(losses)

    def statistics(self, batch: Any) -> Mapping[str, Any]:
        loss, count = self.loss(batch)
        samples = self._sampled(batch[0] if isinstance(batch, tuple) else batch)
        return {"loss": loss, "count": count, "samples": samples}

    def scores(self, totals: Mapping[str, Any]) -> Mapping[str, Any]:
        return Task.scores(self, {name: each for name, each in totals.items() if name != "samples"})

    def _pair_log_probs(self, batch: Any) -> Tensor:
        """Return a row for each pair: the chosen answer's log-probability, and the rejected's."""
        if not (isinstance(batch, TokenBatch) and batch.examples[0].is_pair):
            raise UsageError("model=dpo needs pairs of answers. Set data=preferences.")
        log_probs = self._log_probs(batch)[0]
        rows = torch.nn.utils.rnn.pad_sequence(log_probs.split(batch.counts), batch_first=True)
        return rows.sum(1).view(-1, 2)

    def _of_base(self, batch: TokenBatch) -> Tensor:
        if not self._adapter or hasattr(self, "reference_rows"):
            raise UsageError("With model.reference=once, DPO.loss takes (batch, reference rows).")
        with torch.no_grad(), eval_mode(self.model), self._adapter.disabled():
            return self._pair_log_probs(batch)
