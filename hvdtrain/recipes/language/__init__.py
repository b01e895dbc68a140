"""Chat fine-tuning, preferences and pretraining, which need the `language` extra."""

from hvdtrain.recipes.language.chat import Chat, Preferences
from hvdtrain.recipes.language.corpus import Tokens
from hvdtrain.recipes.language.dpo import DPO
from hvdtrain.recipes.language.model import LanguageModel
from hvdtrain.recipes.language.pretraining import Pretraining

__all__ = ["DPO", "Chat", "LanguageModel", "Preferences", "Pretraining", "Tokens"]
