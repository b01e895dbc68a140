"""Listen, Attend and Spell (Chan et al. 2016), as in Lingvo's LibriSpeech recipe."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hvdtrain.data.transfer import sent
from hvdtrain.recipes.recurrent import TwoWayLSTM, lstm
from hvdtrain.recipes.search import Search
from hvdtrain.recipes.settings import check_choice, check_count, check_fraction, require
from hvdtrain.recipes.speech.frames import Frames
from hvdtrain.recipes.speech.recognizer import Recognizer
from hvdtrain.recipes.speech.speller import Memory, attend, spell
from hvdtrain.recipes.speech.vocabulary import END, IGNORED, START, Tokens


class Listener(nn.Module):
    def __init__(self, bins: int, channels: int, width: int, layers: int, momentum: float) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs, channels, 3, stride=2, padding=1, bias=False)
            for inputs in (1, channels)
        )
        sizes = [-(-bins // 4) * channels] + [2 * width] * (layers - 1)
        self.layers = nn.ModuleList(TwoWayLSTM(size, width) for size in sizes)
        self.projections = nn.ModuleList(nn.Linear(size, size, bias=False) for size in sizes[1:])
        self.norms = nn.ModuleList(
            nn.BatchNorm1d(size, eps=1e-3, momentum=momentum)
            for size in (channels, channels, *sizes[1:])
        )

    def forward(self, x: Tensor, frames: Frames) -> tuple[Tensor, Frames]:
        x, norms = x[..., None], iter(self.norms)
        for convolution in self.convolutions:
            x, frames = convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), frames.strided(2)
            x = frames.normalised(next(norms), x).relu()  # type: ignore[arg-type]
        x = self.layers[0](x.flatten(2), frames.padding)
        for projection, layer in zip(self.projections, list(self.layers)[1:], strict=True):
            x = layer(frames.normalised(next(norms), projection(x)).relu(), frames.padding)  # type: ignore[arg-type]
        return x, frames


class ListenAttendSpell(Recognizer):
    """Its count is target tokens. `units` is for the datasets, which make `vocabulary` of it.

    `init` is lingvo, or small: torch's own, with which narrow models learn sooner.
    """

    vocabulary: Tokens

    def __init__(
        self,
        features: Mapping[str, Any],
        vocabulary: Mapping[str, Any],
        units: Mapping[str, Any] | None = None,
        width: int = 1024,
        layers: int = 4,
        channels: int = 32,
        embedding: int = 76,
        attention: int = 128,
        norm_momentum: float = 0.001,
        label_smoothing: float = 0.0,
        init: str = "lingvo",
        beam: int = 8,
    ) -> None:
        super().__init__(features, vocabulary)
        wanted = "graphemes or pieces, since this model predicts characters or word pieces"
        require(isinstance(self.vocabulary, Tokens), "model.units.kind", vocabulary["kind"], wanted)
        check_count("model.width", width)
        check_count("model.layers", layers)
        check_count("model.channels", channels)
        check_count("model.embedding", embedding)
        check_count("model.attention", attention)
        if norm_momentum is not None:  # BatchNorm then keeps a plain average
            check_fraction("model.norm_momentum", norm_momentum)
        check_fraction("model.label_smoothing", label_smoothing)
        check_choice("model.init", init, ("lingvo", "small"))
        check_count("model.beam", beam)
        self.label_smoothing, self.search = label_smoothing, Search(START, END, beam, 0, 0)
        self.listener = Listener(self.features.bins, channels, width, layers, norm_momentum)
        self.embedding = nn.Embedding(len(self.vocabulary), embedding)
        self.first = nn.LSTMCell(embedding + 2 * width, width)
        self.key = nn.Linear(2 * width, attention, bias=False)
        self.query = nn.Linear(width, attention, bias=False)
        self.vector = nn.Parameter(torch.empty(attention))
        self.second = lstm(3 * width, width)
        self.output = nn.Linear(3 * width, len(self.vocabulary))
        for weight in (self.key.weight, self.query.weight, self.vector):
            nn.init.uniform_(weight, -(limit := (3 / weight.shape[-1]) ** 0.5), limit)
        if init == "lingvo":
            self._start_as_lingvo()

    def _start_as_lingvo(self) -> None:
        for module in (self.listener.layers, self.first, self.second, self.output):
            for weight in module.parameters():
                nn.init.uniform_(weight, -0.1, 0.1) if weight.dim() > 1 else nn.init.zeros_(weight)
        for weight in self.listener.convolutions.parameters():
            # BatchNorm follows, so Lingvo's 0.001 would only inflate their gradient past skip_norm.
            nn.init.normal_(weight, std=0.1)
        for weight in self.listener.projections.parameters():
            nn.init.trunc_normal_(weight, std=0.1, a=-0.2, b=0.2)
        nn.init.uniform_(self.embedding.weight, -1, 1)

    def noisy_parameters(self) -> list[nn.Parameter]:
        spared = ("listener.convolutions", "listener.projections", "listener.norms")
        named = self.named_parameters()
        return [p for name, p in named if not name.startswith(spared) and "bias" not in name]

    def encode(self, batch: Any) -> Memory:
        x = batch["features"]
        values, frames = self.listener(x, Frames(batch["frames"], x.shape[1], x.device))
        dtype = self.vector.dtype
        mask = torch.zeros_like(frames.padding, dtype=dtype).masked_fill(frames.padding, -torch.inf)
        return Memory(values.to(dtype), self.key(values).to(dtype), mask)

    def objective(self, encoded: Memory, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits, wanted = (
            self.logits(encoded, targets[:, :-1].clamp(min=0)),
            targets[:, 1:].flatten(),
        )
        chances, count = logits.flatten(0, 1).float().log_softmax(1), (wanted != IGNORED).sum()
        loss = functional.nll_loss(chances, wanted, ignore_index=IGNORED, reduction="sum")
        self.log("log_perplexity", loss)
        self.log("tokens_right", (chances.argmax(1) == wanted).sum())
        if self.label_smoothing:
            loss = loss.lerp(-(chances.mean(1) * (wanted != IGNORED)).sum(), self.label_smoothing)
        return loss, count

    def logits(self, memory: Memory, tokens: Tensor) -> Tensor:
        """Return the scores of what follows each of the given tokens."""
        cell, size = self.first, self.embedding.embedding_dim
        with torch.autocast(tokens.device.type, enabled=False):
            bias = cell.bias_ih + cell.bias_hh
            inputs = functional.linear(self.embedding(tokens.T), cell.weight_ih[:, :size], bias)
            recurrent = torch.cat([cell.weight_ih[:, size:], cell.weight_hh], 1)
            states = spell(inputs, recurrent, self.query.weight, self.vector, memory)
        return self._read_out(states.transpose(0, 1), None)[0]

    def _read_out(self, states: Tensor, carried: Any) -> tuple[Tensor, Any]:
        outputs, carried = self.second(states, carried)
        return self.output(torch.cat([outputs, states[..., : -outputs.shape[2]]], 2)), carried

    def transcribe(self, encoded: Memory, frames: list[int]) -> list[list[str]]:
        limits = sent(list(map(self.vocabulary.longest, frames)), self.vector.device)
        return list(map(self.vocabulary.decode, self.best_tokens(encoded, limits)))

    def best_tokens(self, memory: Memory, limits: Tensor) -> list[list[int]]:
        first = attend(torch.zeros_like(memory.keys[:, :1]), memory, self.vector)[0]
        context = first.expand(-1, self.search.beam, -1).flatten(0, 1)
        lower: Any = None
        upper: Any = None

        def advance(tokens: Tensor, parents: Tensor, remaining: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal memory, context, lower, upper
            if len(remaining) < len(memory.keys):
                memory = Memory(*(part[remaining] for part in memory))
            inputs = torch.cat([self.embedding(tokens.flatten()), context[parents]], 1)
            lower = self.first(inputs, lower and tuple(part[parents] for part in lower))
            queries = self.query(lower[0]).view(*tokens.shape, -1)
            context, weights = attend(queries, memory, self.vector)
            context, upper = context.flatten(0, 1), upper and tuple(p[:, parents] for p in upper)
            logits, upper = self._read_out(torch.cat([context, lower[0]], 1)[:, None], upper)
            return logits.float().log_softmax(2).view(*tokens.shape, -1), weights

        return self.search.run(advance, limits)
