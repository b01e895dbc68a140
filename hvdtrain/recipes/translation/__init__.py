"""Translation with GNMT, which needs the `translation` extra."""

from hvdtrain.recipes.translation.corpus import ParallelText
from hvdtrain.recipes.translation.task import GNMT

__all__ = ["GNMT", "ParallelText"]
