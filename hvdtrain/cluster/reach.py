"""A horovodrun that release 0.1.0 built imports this, until `hvdtrain setup` replaces it."""

from hvdtrain.launch.host_checks import require

__all__ = ["require"]
