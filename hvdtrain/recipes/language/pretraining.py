"""A language model that starts from a config, and that no rank need ever hold whole."""

from functools import cached_property
from typing import Any

from torch.nn import Module

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import library
from hvdtrain.recipes.language.model import LanguageModel


class Pretraining(LanguageModel):
    """With `from_config` off, it goes on from the pretrained weights."""

    def initialize(self, module: Module) -> None:
        if self._adapter:
            raise UsageError(
                "model=pretraining cannot train an adapter. Remove model.lora, or set "
                "model=language_model."
            )
        if self._is_new and module in self._owners:
            self._owners[module]._init_weights(module)

    def training_flops(self, length: float) -> float | None:
        """As in PaLM's appendix B: 6 for each weight that a token meets, and its attention."""
        model, config = self.model, self.model.config.get_text_config()
        tables = {
            id(p)
            for m in model.modules()
            if "Embedding" in type(m).__name__
            for p in m.parameters()
        }
        tables -= {id(p) for p in model.get_output_embeddings().parameters()}
        experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
        used = getattr(config, "num_experts_per_tok", 1) / experts if experts else 1
        weights = sum(
            p.numel() * (used if ".experts." in name else 1) * (6 if p.requires_grad else 4)
            for name, p in model.named_parameters()
            if id(p) not in tables
        )
        if not (heads := getattr(config, "num_attention_heads", None)):
            return None
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        return length * (weights + 12 * config.num_hidden_layers * width * length)

    @cached_property
    def _owners(self) -> dict[Module, Any]:
        """The innermost transformers model round each layer, which knows how to start it."""
        models = (
            m for m in self.model.modules() if isinstance(m, library.transformers().PreTrainedModel)
        )
        return {layer: model for model in models for layer in model.modules()}
