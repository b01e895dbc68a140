"""Train a LightningModule. Only the user's own module imports Lightning."""

from hvdtrain.recipes.lightning.data import LightningData
from hvdtrain.recipes.lightning.task import Lightning

__all__ = ["Lightning", "LightningData"]
