"""GNMT v2's layers (Wu et al. 2016, as changed for MLPerf). Batches are (batch, time, width)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvdtrain.recipes.recurrent import TwoWayLSTM, lstm


class Memory(NamedTuple):
    """The encoded source. `padding` is true where there is no token."""

    values: Tensor
    keys: Tensor
    padding: Tensor


class Encoder(nn.Module):
    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.first = TwoWayLSTM(width, width)
        self.layers = nn.ModuleList(lstm(width * (1 + (n == 0)), width) for n in range(layers - 1))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = self.first(self.dropout(x), padding)
        for number, layer in enumerate(self.layers):
            output = layer(self.dropout(x))[0]
            x = output + x if number else output
        return x


class Attention(nn.Module):
    """Additive attention with a normalised vector: g (v/|v|) . tanh(W q + U k + b)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.vector = nn.Parameter(torch.empty(width).uniform_(-0.1, 0.1))
        self.bias = nn.Parameter(torch.zeros(width))
        self.gain = nn.Parameter(torch.tensor([width**-0.5]))

    def remember(self, values: Tensor, padding: Tensor) -> Memory:
        return Memory(values, self.key(values) + self.bias, padding)

    def forward(self, queries: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """Return the contexts, and the weights over the source."""
        queries = self.query(queries)
        hidden = (queries[:, :, None] + memory.keys.to(queries.dtype)[:, None]).tanh_()
        scores = hidden @ (self.gain * self.vector / self.vector.norm()).to(hidden.dtype)
        weights = scores.float().masked_fill(memory.padding[:, None], -torch.inf).softmax(2)
        return weights.to(memory.values.dtype) @ memory.values, weights


class Decoder(nn.Module):
    """The context never feeds the first layer, so training needs no loop over time."""

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(lstm(width * (1 + (n > 0)), width) for n in range(layers))
        self.attention, self.dropout = Attention(width), nn.Dropout(dropout)

    def forward(
        self, x: Tensor, memory: Memory, states: list[Any] | None = None
    ) -> tuple[Tensor, Tensor, list[Any]]:
        """Return the outputs, the attention weights and each layer's state.

        In a search `x` has several rows for each source; they attend as its time steps would.
        """
        states = list(states or [None] * len(self.layers))
        x, states[0] = self.layers[0](self.dropout(x), states[0])
        context, weights = self.attention(x.reshape(len(memory.keys), -1, x.shape[2]), memory)
        context = context.reshape(x.shape)
        for number, layer in list(enumerate(self.layers))[1:]:
            output, states[number] = layer(self.dropout(torch.cat([x, context], 2)), states[number])
            x = output + x if number > 1 else output
        return x, weights, states
