"""fp16's loss scale, one for all ranks. torch's GradScaler would fail on a rank with no work."""

from typing import Any

GROWTH_INTERVAL = 1000
# It starts low because losses are sums. Powers of two scale and unscale without rounding.
_FIRST, _LEAST, _MOST = 128.0, 2.0**-14, 2.0**24


class LossScale:
    """Halves after an overflow, and doubles after `GROWTH_INTERVAL` steps without. Off, it is 1."""

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.value, self._good_steps = enabled, _FIRST if enabled else 1.0, 0

    @property
    def can_lower(self) -> bool:
        return self.enabled and self.value > _LEAST

    def update(self, skipped: str | None) -> None:
        """Learn from a step's `Decision.skipped`."""
        if skipped == "overflow":
            self.value, self._good_steps = self.value / 2, 0
        elif self.enabled and not skipped:
            self._good_steps += 1
            if self._good_steps == GROWTH_INTERVAL:
                self.value, self._good_steps = min(self.value * 2, _MOST), 0

    def state_dict(self) -> dict[str, Any] | None:
        return {"value": self.value, "good_steps": self._good_steps} if self.enabled else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled:
            self.value, self._good_steps = state["value"], state["good_steps"]
