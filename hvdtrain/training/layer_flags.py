"""What hooks may change about a model's layers, and a `state_dict` does not keep."""

from dataclasses import dataclass

from torch.nn import Module

from hvdtrain.modes import in_eval_mode, set_modes


@dataclass
class FrozenParameters:
    model: Module

    def state_dict(self) -> list[str]:
        return [name for name, p in self.model.named_parameters() if not p.requires_grad]

    def load_state_dict(self, state: list[str]) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in state)


@dataclass
class LayersInEvalMode:
    model: Module

    def state_dict(self) -> list[str]:
        return in_eval_mode(self.model)

    def load_state_dict(self, state: list[str]) -> None:
        set_modes(self.model, set(state))
