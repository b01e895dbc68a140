"""Which of the calls that a `TorchFunctionMode` sees leave a tensor's values alone."""

from typing import Any

_METHODS = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "storage_offset", "requires_grad_"),
    *("__len__", "__hash__", "_has_compatible_shallow_copy_type", "is_inference"),
}
_VIEWS = ("data", "T", "mT", "H", "mH", "real", "imag")


def property_of(func: Any) -> tuple[str, str] | None:
    """Return a property's name, and `__get__` or `__set__`."""
    name = getattr(func, "__name__", "")
    return (
        (getattr(func.__self__, "__name__", ""), name) if name in ("__get__", "__set__") else None
    )


def needs_no_values(func: Any) -> bool:
    accessed = property_of(func)
    return accessed[0] not in _VIEWS if accessed else getattr(func, "__name__", "") in _METHODS
