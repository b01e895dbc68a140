"""The recurrent core of the attention decoder: its first LSTM and the attention.

Autograd would add a gradient the size of the encoder's whole output at every token, and keep
every token's attention activations. This backward pass adds those up in one product at the
end, and computes the activations again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Memory(NamedTuple):
    """The encoder's output. `mask` is 0 on real frames and minus infinity on padding."""

    values: Tensor
    keys: Tensor
    mask: Tensor


def attend(queries: Tensor, memory: Memory, vector: Tensor) -> tuple[Tensor, Tensor]:
    """Return contexts and weights, for projected queries (batch, hypotheses, units)."""
    hidden = (memory.keys[:, None] + queries[:, :, None]).tanh_()
    weights = (hidden @ vector + memory.mask[:, None]).softmax(2)
    return weights @ memory.values, weights


def spell(
    inputs: Tensor, recurrent: Tensor, query: Tensor, vector: Tensor, memory: Memory
) -> Tensor:
    """Return [context; LSTM output] for each token, as (tokens, batch, width).

    `inputs` holds the embeddings' share of the gates, with the biases. `recurrent` maps the last
    token's result to the rest, and `query` maps an LSTM output to the attention's units.
    """
    first = attend(torch.zeros_like(memory.keys[:, :1]), memory, vector)[0][:, 0]
    return _Spell.apply(inputs, recurrent, query, vector, first, *memory)


class _Spell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Tensor) -> Tensor:
        inputs, recurrent, query, vector, first, values, keys, mask = arguments
        (tokens, count, _), width, depth = inputs.shape, query.shape[1], first.shape[1]
        gates = inputs.clone(memory_format=torch.contiguous_format)
        states = inputs.new_zeros(tokens + 1, count, depth + width)
        cells = inputs.new_zeros(tokens + 1, count, width)
        queries = inputs.new_empty(tokens, count, len(query))
        weights = inputs.new_empty(tokens, count, mask.shape[1])
        states[0, :, :depth], hidden = first, torch.empty_like(keys)
        for t in range(tokens):
            into, forget, new, out = gates[t].addmm_(states[t], recurrent.T).chunk(4, 1)
            gates[t, :, : 2 * width].sigmoid_()
            torch.addcmul(forget * cells[t], into, new.tanh_(), out=cells[t + 1])
            output = torch.mul(out.sigmoid_(), cells[t + 1].tanh(), out=states[t + 1, :, depth:])
            torch.mm(output, query.T, out=queries[t])
            torch.add(keys, queries[t, :, None], out=hidden).tanh_()
            weights[t] = (hidden @ vector).add_(mask).softmax(1)
            states[t + 1, :, :depth] = torch.bmm(weights[t, :, None], values)[:, 0]
        saved = (recurrent, query, vector, values, keys, gates, states, cells, queries, weights)
        ctx.save_for_backward(*saved)
        return states[1:]

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        recurrent, query, vector, values, keys, gates, states, cells, queries, weights = (
            ctx.saved_tensors
        )
        (tokens, count, _), depth = gates.shape, values.shape[2]
        into, forget, new, out = gates.chunk(4, 2)
        squashed = cells[1:].tanh()
        # Slopes that need no recursion: of the cell, and of each gate before its squashing.
        cell_slopes = out * (1 - squashed.square())
        d_gates = torch.stack(
            [
                new * into * (1 - into),
                cells[:-1] * forget * (1 - forget),
                into * (1 - new.square()),
                squashed * out * (1 - out),
            ],
            2,
        )
        d_states = torch.cat([torch.zeros_like(outer[:1]), outer])
        d_queries, d_keys = torch.empty_like(queries), torch.zeros_like(keys)
        d_vector, d_cell = torch.zeros_like(vector), torch.zeros_like(cells[0])
        hidden = torch.empty_like(keys)
        for t in reversed(range(tokens)):
            d_context, d_output = d_states[t + 1, :, :depth], d_states[t + 1, :, depth:]
            d_scores = torch.bmm(d_context[:, None], values.mT)[:, 0].mul_(weights[t])
            d_scores.addcmul_(weights[t], d_scores.sum(1, keepdim=True), value=-1)
            torch.add(keys, queries[t, :, None], out=hidden).tanh_()
            d_vector.addmv_(hidden.flatten(0, 1).T, d_scores.flatten())
            # Both still lack the factor `vector`, which is the same for every token.
            d_hidden = torch.ops.aten.tanh_backward(d_scores[..., None].expand_as(hidden), hidden)
            d_keys += d_hidden
            torch.sum(d_hidden, 1, out=d_queries[t]).mul_(vector)
            d_output = torch.addmm(d_output, d_queries[t], query)
            d_cell.addcmul_(d_output, cell_slopes[t])
            d_gates[t, :, :3] *= d_cell[:, None]
            d_gates[t, :, 3] *= d_output
            d_cell *= forget[t]
            d_states[t].addmm_(d_gates[t].view(count, -1), recurrent)
        d_gates = d_gates.flatten(2)
        return (
            d_gates,
            d_gates.flatten(0, 1).T @ states[:-1].flatten(0, 1),
            d_queries.flatten(0, 1).T @ states[1:, :, depth:].flatten(0, 1),
            d_vector,
            d_states[0, :, :depth],
            weights.permute(1, 2, 0) @ d_states[1:, :, :depth].transpose(0, 1),
            d_keys.mul_(vector),
            None,
        )
