"""A horovodrun that an earlier release built imports this, until `hvdtrain setup` replaces it."""

from hvdtrain.launch.host_checks import require

__all__ = ["require"]
