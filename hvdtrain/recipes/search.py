"""Batched beam search, with GNMT's length and coverage penalties."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# What follows a hypothesis's end. It is never chosen before that.
PAD = 0

# Takes each hypothesis's last token (sentences, beam), the row of the last call that it goes on
# from, and which of that call's sentences remain. Returns log-probabilities and attention weights.
Advance = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Search:
    """`start` and `end` are the tokens that open and close a sentence."""

    start: int
    end: int
    beam: int = 5
    length_penalty: float = 0.6
    coverage_penalty: float = 0.1

    def final_score(self, log_probability: Tensor, length: Tensor, coverage: Tensor) -> Tensor:
        """`length` counts both of those; `coverage` is the total attention on each source token."""
        covered = torch.where(coverage > 0, coverage.clamp(max=1), 1).log().sum(-1)
        normalised = log_probability / ((5 + length) / 6) ** self.length_penalty
        return normalised + self.coverage_penalty * covered

    def run(self, advance: Advance, limits: Tensor) -> list[list[int]]:
        """Return each sentence's best tokens. It ends after its own limit, whatever its batch."""
        count, device = len(limits), limits.device
        remaining = rows = torch.arange(count, device=device)
        tokens = torch.full((count, self.beam, 1), self.start, device=device)
        parents = torch.arange(count * self.beam, device=device)
        # All start alike, so all but one start dead.
        scores = torch.full((count, self.beam), -torch.inf, device=device)
        scores[:, 0] = 0
        ended, coverage = scores.isinf(), torch.zeros(count, self.beam, 1, device=device)
        results: list[list[int]] = [[] for _ in range(count)]
        sentences = list(range(count))
        while sentences:
            choices, attention = advance(tokens[..., -1], parents.flatten(), remaining)
            coverage = coverage + attention * ~ended[..., None]
            self._restrict(choices, ended, at_limit=tokens.shape[2] > limits)
            scores, best = (scores[..., None] + choices).flatten(1).topk(self.beam)
            beams, chosen = best // choices.shape[2], best % choices.shape[2]
            remaining = rows[: len(sentences)]
            kept = remaining[:, None], beams
            tokens = torch.cat([tokens[kept], chosen[..., None]], 2)
            ended = ended[kept] | (chosen == self.end) | ~scores.isfinite()
            coverage, parents = coverage[kept], remaining[:, None] * self.beam + beams

            # The one read of the device: whether each sentence is done, and its best so far.
            done = ended.all(1)
            final = self.final_score(scores, (tokens != PAD).sum(2), coverage)
            report = torch.cat([done[:, None], tokens[remaining, final.argmax(1), 1:]], 1)
            going_on = []
            for sentence, row in zip(sentences, report.cpu().numpy(), strict=True):
                if row[0]:
                    results[sentence] = [n for n in row[1:].tolist() if n not in (self.end, PAD)]
                else:
                    going_on.append(sentence)
            if len(going_on) < len(sentences):
                # Unlike nonzero, this does not ask the device for a size.
                sentences, remaining = going_on, done.byte().argsort(stable=True)[: len(going_on)]
                state = (limits, tokens, scores, ended, coverage, parents)
                limits, tokens, scores, ended, coverage, parents = (
                    each[remaining] for each in state
                )
        return results

    def _restrict(self, choices: Tensor, ended: Tensor, at_limit: Tensor) -> None:
        """An ended hypothesis stays in the beam at no cost, and one at its limit must end."""
        ending = choices[..., self.end].masked_fill(ended, -torch.inf)
        choices.masked_fill_((ended | at_limit[:, None])[..., None], -torch.inf)
        choices[..., self.end], choices[..., self.start] = ending, -torch.inf
        choices[..., PAD] = torch.where(ended, 0, -torch.inf)
