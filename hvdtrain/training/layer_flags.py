"""What may change about a model's layers in mid-run, and a `state_dict` does not keep."""

from collections.abc import Collection

from torch.nn import Module

from hvdtrain.modes import in_eval_mode, set_modes


class LayerFlags:
    """The names of the frozen parameters, or of the layers in eval mode."""

    def __init__(self, model: Module) -> None:
        self.model = model

    def state_dict(self) -> list[str]:
        raise NotImplementedError

    def load_state_dict(self, state: Collection[str]) -> None:
        raise NotImplementedError

    def carry_over(self, saved: Collection[str], saved_at_start: Collection[str]) -> None:
        """Take the saved flags, except where a changed config now starts with another."""
        now = set(self.state_dict())
        changed = now.symmetric_difference(saved_at_start)
        self.load_state_dict((set(saved) - changed) | (now & changed))


class FrozenParameters(LayerFlags):
    def state_dict(self) -> list[str]:
        return [name for name, p in self.model.named_parameters() if not p.requires_grad]

    def load_state_dict(self, state: Collection[str]) -> None:
        frozen = set(state)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in frozen)


class LayersInEvalMode(LayerFlags):
    def state_dict(self) -> list[str]:
        return in_eval_mode(self.model)

    def load_state_dict(self, state: Collection[str]) -> None:
        set_modes(self.model, set(state))
