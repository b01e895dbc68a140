"""LF-MMI's two sums over all paths, in float64. The only Python loops are over time.

A GPU runs each operation of such a loop sooner than the host can launch it, so each sum takes two
operations a frame. The backward recursion is the forward one on a mirrored graph and mirrored
frames, so both run in one loop, stacked. With alpha and gamma both counting frame t's emission, a
state's posterior is alpha * gamma / emission / total.

`bigram[i, j]` is log P(j | i); row 0 is the start, and column 0 the end.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hvdtrain.recipes.speech.graphs import NEVER, Graphs

# Frames whose arcs are prepared together.
_CHUNK = 24
# Frames between the denominator's rescalings. Each may lose a factor of its least likely bigram.
_RESCALE = 8
# The product of two less likely emissions may be subnormal, which takes a hundred times as long.
_LEAST_EMISSION = -300.0
_BITS = math.log2(math.e)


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
        bigram = bigram.double()
        moves = bigram[phones[rows, starts], phones[rows, ends]]
        weights, finals = weights + moves * enters_phone, finals + bigram[phones, 0]
    firsts = weights[0].masked_fill(graphs.neighbours[0] != 0, NEVER).max(2).values
    # Arcs lead, so that sums over them run along whole rows of states.
    weights = weights.permute(3, 0, 1, 2).contiguous()
    return _Sparse.apply(scores, weights, torch.stack([firsts, finals]), graphs, lengths)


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


def _by_class(posteriors: Tensor, labels: Tensor, classes: int) -> Tensor:
    sums = posteriors.new_zeros(*posteriors.shape[:-1], classes)
    return sums.scatter_add_(-1, labels.expand_as(posteriors), posteriors)


def _possible(logs: Tensor) -> Tensor:
    return torch.where(logs > NEVER / 2, logs, 0)


class _Sparse(torch.autograd.Function):
    """The two directions meet at each utterance's middle frame, which gives the total.

    Up to there they work in logarithms, since a forced alignment's states differ by more than a
    float can span. From there the posteriors flow back to both ends, in probabilities.

    `weights` is (arcs, 2, batch, states), and `initial` (2, batch, states).
    """

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, weights: Tensor, initial: Tensor, graphs: Graphs, lengths: Tensor
    ) -> Tensor:
        (count, frames, classes), device = scores.shape, scores.device
        steps = torch.arange(frames // 2 + 1, device=device)[:, None]
        rows, ways = torch.arange(count, device=device), torch.arange(2, device=device)[:, None]
        last = lengths - 1
        steps = torch.minimum(steps, last)
        order = torch.stack([steps, last - steps], 1)
        middle = ((last + ways) // 2, ways, rows)
        both = scores[rows, order].double().clamp_(min=NEVER)
        emissions = both.gather(3, graphs.labels.expand(len(order), 2, -1, -1))
        bound = _bound(both, weights, initial)
        # What `_log_sums` makes up gains at most `bound`, and a real path loses at most that.
        lift = 2 * bound + 100
        targets, sources = _routes(graphs)
        sums = _log_sums(initial + lift[:, None], emissions, weights, targets)
        met = sums[middle].sum(0).sub_(_possible(emissions[middle][0]))
        total = met.logsumexp(1).sub_(lift, alpha=2)
        unfit = total < -bound - 1
        if any(ctx.needs_input_grad):
            posteriors = torch.zeros_like(sums)
            posteriors[middle] = met.softmax(1)
            arrived = torch.sub(sums, emissions, out=emissions)
            uses = _flow_back(posteriors, sums, arrived, weights, sources)
            parts = _by_class(posteriors, graphs.labels, classes)
            parts[middle[0][1], 1, rows] = parts.new_zeros(())  # both ways have this frame
            places = order.flatten(0, 1).T[..., None].expand(-1, -1, classes)
            by_class = parts.new_zeros(scores.shape)
            by_class.scatter_add_(1, places, parts.flatten(0, 1).transpose(0, 1))
            ctx.save_for_backward(by_class, uses, posteriors[0].clone(), unfit)
        return total.masked_fill_(unfit, NEVER)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        by_class, uses, initial, unfit = ctx.saved_tensors
        scale = outer.masked_fill(unfit, 0)[:, None]
        return by_class * scale[:, None], uses * scale, initial * scale, None, None


def _bound(frames: Tensor, weights: Tensor, initial: Tensor) -> Tensor:
    """Return for each utterance a limit on the size of the logarithm of any sum of its paths."""
    arcs = _possible(torch.cat([weights, initial[None]])).abs_().amax((0, 1, 3))
    each_frame = _possible(frames).abs_().amax(3).add_(arcs + math.log(2 * len(weights)))
    return each_frame.sum((0, 1))


def _routes(graphs: Graphs) -> tuple[Tensor, Tensor]:
    """Return where each arc out is listed among those in, and the state that each arc in leaves.

    Both are flat, in the order (arcs, 2, batch, states). So that no one address is busy, padding
    stays with its own state: out, it leads to a row after the last arcs in.
    """
    inward, real = graphs.neighbours, graphs.weights > NEVER / 2
    outward, (_, count, states, arcs) = inward.flip(0), inward.shape
    own = torch.arange(2 * count * states, device=inward.device).view(2, count, states, 1)
    base = own[:, :, :1]
    listed = (inward + base).view(-1, arcs)
    ends = outward + base
    # A state's real arcs come before its padding, and argmax gives the first match.
    places = (listed[ends] == own[..., None]).byte().argmax(4)
    targets = torch.where(real.flip(0), ends.add_(places, alpha=len(listed)), own + listed.numel())
    sources = torch.where(real, listed.view_as(real), own)
    return targets.permute(3, 0, 1, 2).flatten(), sources.permute(3, 0, 1, 2).flatten()


def _log_sums(initial: Tensor, emissions: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
    """Return the log sum of the paths to each state at each frame.

    logsumexp is many kernels, and log_softmax one. So each state's arcs in are joined by a zero for
    each arc out, which log_softmax turns into minus the log sum, ready to send along that arc. The
    zeros make up paths of weight 1, and the caller lifts the real ones far enough above them.
    """
    arcs, length = len(weights), min(_CHUNK, len(emissions) - 1)
    # Rows: the zeros, the arcs in, and one for what padding sends.
    paths = emissions.new_zeros(length, 2 * arcs + 1, *weights.shape[1:])
    # Each frame's results start a row after the last one's, of which only the first row is kept.
    kept = emissions.new_empty(length + 2 * arcs, *weights.shape[1:])
    results = kept.unfold(0, 2 * arcs, 1)[:length].movedim(-1, 1)
    parts = paths[:, arcs:].flatten(1), paths[:, :-1], results, results[:, :arcs].flatten(1)
    steps = list(zip(*parts, strict=True))
    sums = torch.empty_like(emissions)
    sent = torch.add(initial, emissions[0], out=sums[0]).neg().expand_as(weights).flatten()
    for start in range(1, len(emissions), _CHUNK):
        chunk = emissions[start : start + _CHUNK]
        torch.add(weights, chunk[:, None], out=paths[: len(chunk), arcs:-1])
        for incoming, terms, result, outgoing in steps[: len(chunk)]:
            incoming.index_add_(0, targets, sent, alpha=-1)
            torch.log_softmax(terms, 0, out=result)
            sent = outgoing
        torch.neg(kept[: len(chunk)], out=sums[start : start + _CHUNK])
    return sums


def _flow_back(
    posteriors: Tensor, sums: Tensor, arrived: Tensor, weights: Tensor, sources: Tensor
) -> Tensor:
    """Add each frame's posteriors to the frame before, and return the arcs' expected uses.

    `arrived` is `sums` without each frame's own emission. Both are overwritten.
    """
    # In bits, since on a CPU exp, unlike exp2, is very slow where its result is 0.
    sums, arrived, weights = sums.mul_(_BITS), arrived.mul_(_BITS), weights * _BITS
    uses, last = torch.zeros_like(weights), len(sums) - 1
    room, ones = sums.new_empty(min(_CHUNK, last), *weights.shape), sums.new_ones(_CHUNK)
    for start in reversed(range(0, last, _CHUNK)):
        size = min(_CHUNK, last - start)
        shares, before = room[:size], sums[start : start + size].flatten(1)
        torch.gather(before, 1, sources.expand(size, -1), out=shares.flatten(1))
        shares.add_(weights).sub_(arrived[start + 1 : start + 1 + size, None]).exp2_()
        for t in reversed(range(start, start + size)):
            taken = shares[t - start].mul_(posteriors[t + 1])
            posteriors[t].view(-1).scatter_add_(0, sources, taken.view(-1))
        uses.view(-1).addmv_(shares.flatten(1).T, ones[:size])
    return uses


class _Dense(torch.autograd.Function):
    """In rescaled probabilities: every state is a step or two from every other."""

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, moves: Tensor, finals: Tensor, labels: Tensor, lengths: Tensor
    ) -> Tensor:
        count, frames, classes = scores.shape
        steps = torch.arange(frames, device=scores.device)[:, None]
        rows, counted = torch.arange(count, device=scores.device), steps < lengths
        mirrored = torch.where(counted, lengths - 1 - steps, steps)
        # With its likeliest class at 1, no frame can shrink the sums by more than the bigram does.
        peaks = scores.amax(2, keepdim=True).double()
        chances = (scores - peaks).clamp_(min=_LEAST_EMISSION).exp_().transpose(0, 1)
        sums = torch.stack([chances, chances[mirrored, rows]], 1)
        sums = sums.gather(3, labels.expand(frames, 2, count, -1))
        # A last column of ones makes each product give the frame's sum too.
        matrices = functional.pad(torch.stack([moves, moves.T]), (0, 1), value=1)
        arriving = functional.pad(torch.stack([moves[0], finals]), (0, 1), value=1)
        arriving = arriving[:, None].expand(-1, count, -1)
        emissions, scales = sums[:, 0].clone(), []
        for step, now in enumerate(sums):
            now.mul_(arriving[..., :-1])
            if step % _RESCALE == 0:
                now.div_(arriving[..., -1:])
                scales.append(arriving[0, :, -1])
            arriving = torch.bmm(now, matrices)
        alpha, logs = sums[:, 0], peaks[..., 0].T.clone()
        logs[::_RESCALE] += torch.stack(scales).log_()
        total = torch.where(counted, logs, 0).sum(0)
        if ctx.needs_input_grad[0]:
            posteriors = torch.div(alpha, emissions, out=emissions).mul_(sums[mirrored, 1, rows])
            by_class = _by_class(posteriors, labels, classes)
            by_class.div_(by_class.sum(2, keepdim=True)).masked_fill_(~counted[..., None], 0)
            ctx.save_for_backward(by_class.transpose(0, 1))
        return total + (alpha[lengths - 1, rows] @ finals).log()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * outer[:, None, None], None, None, None, None
