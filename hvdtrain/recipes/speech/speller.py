"""The recurrent core of the attention decoder: its first LSTM and the attention.

Autograd would add a gradient the size of the encoder's whole output at every token, and keep
every token's attention activations. This backward pass adds those up in one product at the
end, and computes the activations again, for several tokens at once. The loops hold as few
operations as they can, since each is a launch on a GPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Tokens whose attention activations the backward pass holds at once.
_CHUNK = 8
_softmax_backward = torch.ops.aten._softmax_backward_data.out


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
        scores = mask.repeat(tokens, 1, 1)
        weights, news = torch.empty_like(scores), torch.empty_like(cells[1:])
        states[0, :, :depth], hidden = first, keys.new_empty(keys.shape)
        for t in range(tokens):
            into, forget, new, out = gates[t].addmm_(states[t], recurrent.T).chunk(4, 1)
            torch.tanh(new, out=news[t])
            gates[t].sigmoid_()
            torch.addcmul(forget * cells[t], into, news[t], out=cells[t + 1])
            output = torch.mul(out, cells[t + 1].tanh(), out=states[t + 1, :, depth:])
            torch.mm(output, query.T, out=queries[t])
            torch.add(keys, queries[t, :, None], out=hidden).tanh_()
            scores[t].view(-1).addmv_(hidden.flatten(0, 1), vector)
            torch.softmax(scores[t], 1, out=weights[t])
            torch.bmm(weights[t, :, None], values, out=states[t + 1, :, None, :depth])
        given = (recurrent, query, vector, values, keys)
        ctx.save_for_backward(*given, gates, news, states, cells, queries, weights)
        return states[1:]

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        recurrent, query, vector, values, keys, *kept = ctx.saved_tensors
        gates, news, states, cells, queries, weights = kept
        tokens, depth = len(gates), values.shape[2]
        cell_slopes, slopes = _lstm_slopes(gates, news, cells)
        d_gates = slopes[:, :, 1:].view(gates.shape)
        d_states = torch.cat([torch.zeros_like(outer[:1]), outer])
        d_scores, d_cell = torch.empty_like(weights), torch.zeros_like(cells[0])
        # These two lack the factor `vector`, which is the same for every token.
        d_queries, d_keys = torch.empty_like(queries), torch.zeros_like(keys)
        d_vector, scaled_query = torch.zeros_like(vector), vector[:, None] * query
        room, one = keys.new_empty(2, min(_CHUNK, tokens), *keys.shape), keys.new_ones(())
        for start in reversed(range(0, tokens, _CHUNK)):
            chunk = slice(start, min(start + _CHUNK, tokens))
            hidden, d_hidden = room[:, : chunk.stop - start]
            torch.add(keys, queries[chunk, :, None], out=hidden).tanh_()
            torch.addcmul(one, hidden, hidden, value=-1, out=d_hidden)
            for t in reversed(range(start, chunk.stop)):
                d_context, d_output = d_states[t + 1, :, :depth], d_states[t + 1, :, depth:]
                d_weights = torch.bmm(d_context[:, None], values.mT)[:, 0]
                _softmax_backward(d_weights, weights[t], 1, weights.dtype, grad_input=d_scores[t])
                torch.bmm(d_scores[t, :, None], d_hidden[t - start], out=d_queries[t, :, None])
                d_output.addmm_(d_queries[t], scaled_query)
                slopes[t, :, :4].mul_(torch.addcmul(d_cell, d_output, cell_slopes[t])[:, None])
                slopes[t, :, 4].mul_(d_output)
                d_cell = slopes[t, :, 0]
                d_states[t].addmm_(d_gates[t], recurrent)
            d_vector.addmv_(hidden.flatten(0, 2).T, d_scores[chunk].flatten())
            d_keys += d_hidden.mul_(d_scores[chunk, ..., None]).sum(0)
        return (
            d_gates,
            d_gates.flatten(0, 1).T @ states[:-1].flatten(0, 1),
            d_queries.mul_(vector).flatten(0, 1).T @ states[1:, :, depth:].flatten(0, 1),
            d_vector,
            d_states[0, :, :depth],
            weights.permute(1, 2, 0) @ d_states[1:, :, :depth].transpose(0, 1),
            d_keys.mul_(vector),
            None,
        )


def _lstm_slopes(gates: Tensor, news: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slopes that need no recursion: of the output by the cell, and then five stacked.

    Those are of the cell by the last cell and by three gates, and of the output by the fourth.
    Gates are taken before their squashing.
    """
    into, forget, _, out = gates.chunk(4, 2)
    squashed = cells[1:].tanh()
    by_sigmoid, by_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward
    of_cell = [forget, by_sigmoid(news, into), by_sigmoid(cells[:-1], forget), by_tanh(into, news)]
    return by_tanh(out, squashed), torch.stack([*of_cell, by_sigmoid(squashed, out)], 2)
