"""LSTMs over padded batches of the shape (batch, time, width)."""

import torch
from torch import Tensor, nn


def lstm(inputs: int, width: int) -> nn.LSTM:
    return nn.LSTM(inputs, width, batch_first=True)


class TwoWayLSTM(nn.Module):
    """Two LSTMs in place of one on packed sequences, which has no fused CPU kernel."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.forwards, self.backwards = lstm(inputs, width), lstm(inputs, width)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        count, length = padding.shape
        steps, lengths = torch.arange(length, device=x.device), (~padding).sum(1, keepdim=True)
        starts = torch.arange(count, device=x.device)[:, None] * length
        order = (starts + torch.where(padding, steps, lengths - 1 - steps)).flatten()

        def mirrored(rows: Tensor) -> Tensor:
            return rows.flatten(0, 1).index_select(0, order).view(count, length, -1)

        return torch.cat([self.forwards(x)[0], mirrored(self.backwards(mirrored(x))[0])], 2)
