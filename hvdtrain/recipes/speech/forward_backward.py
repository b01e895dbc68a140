"""LF-MMI's two sums over all paths, in float64. The only Python loop is over time.

The backward recursion is the forward one on a mirrored graph and mirrored frames, so both run
in one loop, stacked. With alpha and gamma both counting frame t's emission, a state's posterior
is alpha * gamma / emission / total.

`bigram[i, j]` is log P(j | i); row 0 is the start, and column 0 the end.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from hvdtrain.recipes.speech.graphs import NEVER, Graphs

# Elements of the largest temporary tensor, when arcs' posteriors are added up.
_CHUNK = 2**21
# exp() of less is zero or subnormal, and takes a hundred times as long.
_TINY = -600.0


def numerator(scores: Tensor, lengths: Tensor, graphs: Graphs, bigram: Tensor | None) -> Tensor:
    """Return each graph's log total, given log-probabilities (batch, time, classes).

    It is below NEVER / 2 where no path fits.
    """
    weights, finals, phones = graphs.weights, graphs.finals, graphs.phones
    if bigram is not None:
        own = torch.arange(phones.shape[1], device=phones.device)[:, None].expand_as(weights[0])
        starts = torch.stack([graphs.neighbours[0], own])
        ends = torch.stack([own, graphs.neighbours[1]])
        rows = torch.arange(len(phones), device=phones.device)[:, None, None]
        enters_phone = (ends % 2 == 1) & (starts != ends)
        moves = bigram.double()[phones[rows, starts], phones[rows, ends]]
        weights, finals = weights + moves * enters_phone, finals + bigram.double()[phones, 0]
    return _Sparse.apply(scores, weights[0], finals, weights[1].detach(), graphs, lengths)


def denominator(scores: Tensor, lengths: Tensor, bigram: Tensor) -> Tensor:
    """Return the log total over all phone sequences. No gradient reaches `bigram`."""
    chances = bigram.detach().double().exp()
    count, same = len(chances), torch.eye(len(chances), device=chances.device).double()
    # States: the blank after phone 0 (the start) to N, and then phones 1 to N.
    from_blank = torch.cat([same, chances[:, 1:]], 1)
    from_phone = torch.cat([same, (chances * (1 - same) + same)[:, 1:]], 1)[1:]
    numbers = torch.arange(count, device=chances.device)
    labels = torch.cat([numbers * 0, numbers[1:]])
    finals = torch.cat([chances[:, 0] * (numbers > 0), chances[1:, 0]])
    return _Dense.apply(scores, torch.cat([from_blank, from_phone]), finals, labels, lengths)


def _mirrored(values: Tensor, lengths: Tensor) -> Tensor:
    """Reverse each utterance of (time, batch, width) within its own length."""
    steps = torch.arange(len(values), device=values.device)[:, None]
    order = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return values.gather(0, order[..., None].expand_as(values))


def _both_ways(scores: Tensor, lengths: Tensor) -> Tensor:
    """Return (time, 2, batch, classes): the frames forwards and backwards."""
    frames = scores.double().transpose(0, 1)
    return torch.stack([frames, _mirrored(frames, lengths)], 1)


def _within(lengths: Tensor, frames: int) -> Tensor:
    return (torch.arange(frames, device=lengths.device)[:, None] < lengths)[..., None]


def _by_class(posteriors: Tensor, labels: Tensor, like: Tensor) -> Tensor:
    sums = posteriors.new_zeros(*posteriors.shape[:2], like.shape[2])
    return sums.scatter_add_(2, labels.expand_as(posteriors), posteriors).transpose(0, 1)


def _exp_(values: Tensor) -> Tensor:
    return values.clamp_(min=_TINY).exp_()


class _Sparse(torch.autograd.Function):
    """In logarithms, since a forced alignment's states differ by more than a float can span."""

    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        inward: Tensor,
        finals: Tensor,
        outward: Tensor,
        graphs: Graphs,
        lengths: Tensor,
    ) -> Tensor:
        (count, frames, _), states = scores.shape, finals.shape[1]
        # Arcs lead, so that sums over them run along whole rows of states.
        weights = torch.stack([inward, outward]).transpose(2, 3).contiguous()
        neighbours = graphs.neighbours.transpose(2, 3).flatten(2)
        both = _both_ways(scores, lengths)
        sums = both.gather(3, graphs.labels.expand(frames, 2, count, states))
        emissions = sums[:, 0].clone()
        first_arcs = inward.masked_fill(graphs.neighbours[0] != 0, NEVER)
        starts, first_places = first_arcs.max(2, keepdim=True)
        sums[0] += torch.stack([starts[..., 0], finals])
        for before, now in itertools.pairwise(sums):
            paths = before.gather(2, neighbours).view_as(weights).add_(weights)
            best = paths.amax(2, keepdim=True)
            now += _exp_(paths.sub_(best)).sum(2).log_().add_(best[:, :, 0])
        alpha, rows = sums[:, 0], torch.arange(count, device=scores.device)
        total = (alpha[lengths - 1, rows] + finals).logsumexp(1)

        counted = _within(lengths, frames) & (total > NEVER / 2)[:, None]
        gamma = (_mirrored(sums[:, 1], lengths) - total[:, None]).masked_fill_(~counted, NEVER)
        posteriors = _exp_(emissions.neg_().add_(alpha).add_(gamma))
        uses = None
        if ctx.needs_input_grad[1]:
            uses = _arc_uses(alpha[:-1], gamma[1:], neighbours[0], weights[0]).transpose(1, 2)
            uses = uses.scatter_add(2, first_places, posteriors[0, ..., None])
        by_class = _by_class(posteriors, graphs.labels, scores)
        ctx.save_for_backward(by_class, uses, posteriors[lengths - 1, rows])
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        by_class, uses, endings = ctx.saved_tensors
        scale = outer[:, None, None]
        arcs = None if uses is None else uses * scale
        return by_class * scale, arcs, endings * scale[:, 0], None, None, None


def _arc_uses(alpha: Tensor, gamma: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    """Return how often each arc is expected to be taken, given the frames before and after."""
    uses, size = torch.zeros_like(weights), max(1, _CHUNK // weights.numel())
    for before, after in zip(alpha.split(size), gamma.split(size), strict=True):
        paths = before.gather(2, neighbours.expand(len(before), -1, -1))
        paths = paths.view(len(before), *weights.shape).add_(weights).add_(after[:, :, None])
        uses += _exp_(paths).sum(0)
    return uses


class _Dense(torch.autograd.Function):
    """In probabilities, rescaled at each frame: every state is a step or two from every other."""

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, moves: Tensor, finals: Tensor, labels: Tensor, lengths: Tensor
    ) -> Tensor:
        count, frames, _ = scores.shape
        sums = _both_ways(scores, lengths).clamp_(min=_TINY / 2).exp_().index_select(3, labels)
        emissions, matrices = sums[:, 0].clone(), torch.stack([moves, moves.T])
        scales = sums.new_empty(frames, 2, count, 1)
        arriving = torch.stack([moves[0], finals])[:, None]
        for now, scale in zip(sums, scales, strict=True):
            torch.sum(now.mul_(arriving), 2, keepdim=True, out=scale)
            arriving = torch.bmm(now.div_(scale), matrices)
        alpha, rows = sums[:, 0], torch.arange(count, device=scores.device)
        counted = _within(lengths, frames)
        total = torch.where(counted, scales[:, 0].log(), 0).sum((0, 2))
        posteriors = (alpha / emissions).mul_(_mirrored(sums[:, 1], lengths))
        posteriors.div_(posteriors.sum(2, keepdim=True)).masked_fill_(~counted, 0)
        ctx.save_for_backward(_by_class(posteriors, labels, scores))
        return total + (alpha[lengths - 1, rows] @ finals).log()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * outer[:, None, None], None, None, None, None
