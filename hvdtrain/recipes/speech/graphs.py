"""LF-MMI's numerator graphs: CTC's topology over every way to say a transcript.

Each phone of each pronunciation is a node with two states: 2v is the blank after node v, and
2v - 1 emits its phone. State 0 is the leading blank.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.recipes.speech.lexicon import Pronunciation

# The logarithm of zero. Minus infinity would give NaN gradients.
NEVER = -1e30
_HALF = math.log(0.5)


class Graph(NamedTuple):
    """`arcs` has rows of (from, to, log weight); `finals`, of (state, log weight)."""

    phones: list[int]
    arcs: list[tuple[int, int, float]]
    finals: list[tuple[int, float]]


class Graphs(NamedTuple):
    """Padded graphs. `neighbours` and `weights` are (2, batch, states, arcs): in, and then out.

    `phones` is each state's last phone, and `labels` what it emits: that phone, or the blank.
    """

    phones: Tensor
    labels: Tensor
    neighbours: Tensor
    weights: Tensor
    finals: Tensor


def numerator(words: list[list[Pronunciation]], silence: int | None) -> Graph:
    """`silence` may come first and after each word, weighted a half whether taken or not."""
    phones, arcs = [0], [(0, 0, 0.0)]

    def add(phone: int, after: list[tuple[int, float]]) -> int:
        blank = len(phones) + 1
        phones.extend((phone, phone))
        arcs.extend([(blank - 1, blank - 1, 0), (blank - 1, blank, 0), (blank, blank, 0)])
        for earlier, weight in after:
            arcs.append((earlier, blank - 1, weight))
            if earlier and phones[earlier] != phone:
                arcs.append((earlier - 1, blank - 1, weight))
        return blank

    def with_pause(ends: list[int]) -> list[tuple[int, float]]:
        if silence is None:
            return [(end, 0.0) for end in ends]
        halves = [(end, _HALF) for end in ends]
        return [*halves, (add(silence, halves), 0.0)]

    frontier = with_pause([0])
    for pronunciations in words:
        ends = []
        for pronunciation in pronunciations:
            after = frontier
            for phone in pronunciation:
                after = [(add(phone, after), 0.0)]
            ends.append(after[0][0])
        frontier = with_pause(ends)
    finals = [(state, weight) for end, weight in frontier if end for state in (end - 1, end)]
    return Graph(phones, arcs, finals)


def batched(graphs: list[Graph]) -> Graphs:
    count, states = len(graphs), max(len(graph.phones) for graph in graphs)
    phones, finals = np.zeros((count, states), np.int64), np.full((count, states), NEVER)
    for row, graph in enumerate(graphs):
        phones[row, : len(graph.phones)] = graph.phones
        for state, weight in graph.finals:
            finals[row, state] = weight
    arcs = np.concatenate([graph.arcs for graph in graphs])
    rows = np.repeat(np.arange(count), [len(graph.arcs) for graph in graphs])
    start, end = arcs[:, :2].astype(np.int64).T

    # Each arc is listed twice: at its end among the arcs in, and at its start among those out.
    owners = np.concatenate([rows * states + end, (count + rows) * states + start])
    order = np.argsort(owners, kind="stable")
    owners = owners[order]
    places = np.arange(len(owners)) - np.searchsorted(owners, owners)
    neighbours = np.zeros((2 * count * states, places.max() + 1), np.int64)
    weights = np.full(neighbours.shape, NEVER)
    neighbours[owners, places] = np.concatenate([start, end])[order]
    weights[owners, places] = np.tile(arcs[:, 2], 2)[order]
    tables = (table.reshape(2, count, states, -1) for table in (neighbours, weights))
    labels = phones * (np.arange(states) % 2)
    return Graphs(*map(torch.from_numpy, (phones, labels, *tables, finals)))
