"""optim=muon: torch's Muon for the hidden matrices, and AdamW for everything else."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from hvdtrain.errors import UsageError
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)

Group = dict[str, Any]
# A parametrized layer's is `original`. Weight norm's gain is `weight_g` or `original0`.
_WEIGHT = re.compile(r"weight(?!_g$)|^original1?$")


class Muon(Optimizer):
    """Groups with `muon=True` get Muon, scaled to AdamW's step size so that one rate serves both.

    A convolution's kernel counts as a matrix with a row for each output channel.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: Sequence[float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise UsageError(
                f"optim=muon needs torch 2.9 or later, not {torch.__version__}. Upgrade it."
            )
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, {**settings, "betas": tuple(betas), "eps": eps, "muon": False})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if used := [p for p in group["params"] if p.grad is not None]:
                (self._step_muon if group["muon"] else self._step_adamw)(used, group)

    # torch's optimizers are made anew each time, so that all state and settings live in this one.
    def _step_adamw(self, parameters: list[Tensor], group: Group) -> None:
        adamw = AdamW(parameters, **{k: group[k] for k in ("lr", "weight_decay", "betas", "eps")})
        adamw.state = self.state
        adamw.step()

    def _step_muon(self, parameters: list[Any], group: Group) -> None:
        matrices = {parameter.detach().flatten(1): parameter for parameter in parameters}
        settings = {key: group[key] for key in ("lr", "weight_decay", "momentum")}
        muon = torch.optim.Muon(list(matrices), adjust_lr_fn="match_rms_adamw", **settings)
        muon.state = defaultdict(dict, {m: self.state[p] for m, p in matrices.items()})
        for matrix, parameter in matrices.items():
            matrix.grad = parameter.grad.flatten(1)
        muon.step()
        for matrix, parameter in matrices.items():
            if matrix.data_ptr() != parameter.data_ptr():  # channels-last has no flat view
                parameter.copy_(matrix.view(parameter.shape))


def muon_groups(model: nn.Module, groups: list[Group]) -> list[Group]:
    """Divide each group that does not say `muon` into its hidden matrices and the rest."""
    hidden, divided = _hidden_matrices(model), []
    for group in groups:
        divided += [
            {**group, "muon": muon, "params": parameters}
            for muon in (False, True)
            if (
                parameters := [
                    p
                    for p in group["params"]
                    if muon == (group.get("muon", p in hidden) and p.dim() > 1)
                ]
            )
        ]
    chosen = {p for group in divided if group["muon"] for p in group["params"]}
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if chosen.isdisjoint(trained.values()):
        raise UsageError(
            f"optim=muon finds no hidden matrix to train in {type(model).__name__}. Use "
            "optim=adamw, or mark a group of parameter_groups() with muon=True."
        )
    others = [name for name, p in trained.items() if p.dim() > 1 and p not in chosen]
    log.info(
        f"Muon trains {plural(len(chosen.intersection(trained.values())), 'hidden weight')}; "
        f"AdamW trains {some([*others, 'all vectors'], 5)}."
    )
    return divided


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the layers' weights, except those that face the input and the output."""
    weights: list[nn.Parameter] = []
    embeddings: set[nn.Parameter] = set()
    for module in model.modules():
        own = module.named_parameters(recurse=False)
        weights += [p for name, p in own if p.dim() > 1 and _WEIGHT.search(name)]
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            embeddings.update(module.parameters())
    return set(weights) - (embeddings or set(weights[:1])) - set(weights[-1:])
