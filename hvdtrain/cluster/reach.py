"""A horovodrun that release 0.1.0 built imports this, until `hvdtrain setup` replaces it."""

from hvdtrain.launch.reach import require

__all__ = ["require"]
