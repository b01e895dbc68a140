"""Image classification."""

from hvdtrain.recipes.image.digits import Digits
from hvdtrain.recipes.image.folder import ImageFolder
from hvdtrain.recipes.image.resnet import ResNet
from hvdtrain.recipes.image.sharded import TFRecordImages, WebDatasetImages

__all__ = ["Digits", "ImageFolder", "ResNet", "TFRecordImages", "WebDatasetImages"]
