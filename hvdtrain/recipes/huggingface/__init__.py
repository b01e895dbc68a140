"""Hugging Face `transformers` models, which need the `transformers` extra."""

from hvdtrain.recipes.huggingface.images import ProcessorCrop
from hvdtrain.recipes.huggingface.model import HuggingFace
from hvdtrain.recipes.huggingface.text import Text

__all__ = ["HuggingFace", "ProcessorCrop", "Text"]
