"""GNMT as a task: its loss, its translations and their BLEU score."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hvdtrain import Task, UsageError
from hvdtrain.recipes.extras import optional
from hvdtrain.recipes.labels import widened
from hvdtrain.recipes.search import Search
from hvdtrain.recipes.settings import (
    check_choice,
    check_count,
    check_fraction,
    check_number,
    check_switch,
)
from hvdtrain.recipes.translation.corpus import Sentences
from hvdtrain.recipes.translation.network import Decoder, Encoder, Memory
from hvdtrain.recipes.translation.tokenizer import BOS, EOS, PAD, Tokenizer

log = logging.getLogger(__name__)

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Chinese characters: no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


class GNMT(Task):
    """The loss is summed over target tokens, and its count is sentences.

    `init` is mlperf, uniform on ±0.1, or small, with which narrow models learn far sooner.
    """

    def __init__(
        self,
        tokenizer: Mapping[str, Any],
        width: int = 1024,
        layers: int = 4,
        dropout: float = 0.2,
        label_smoothing: float = 0.1,
        init: str = "mlperf",
        beam: int = 5,
        length_penalty: float = 0.6,
        coverage_penalty: float = 0.1,
        bleu_tokenizer: str = "13a",
        bleu_lowercase: bool = True,
    ) -> None:
        super().__init__()
        check_count("model.width", width)
        check_count("model.layers", layers, least=2)
        check_fraction("model.dropout", dropout)
        check_fraction("model.label_smoothing", label_smoothing)
        check_choice("model.init", init, ("mlperf", "small"))
        check_count("model.beam", beam)
        check_number("model.length_penalty", length_penalty)
        check_number("model.coverage_penalty", coverage_penalty)
        check_switch("model.bleu_lowercase", bleu_lowercase)
        self.tokenizer, self.label_smoothing = Tokenizer(tokenizer), label_smoothing
        self.search = Search(BOS, EOS, beam, length_penalty, coverage_penalty)
        try:
            metric = optional("sacrebleu", "translation").BLEU
            self._bleu = metric(bleu_lowercase, force=True, tokenize=bleu_tokenizer)
        except KeyError:
            raise UsageError(
                f"model.bleu_tokenizer is {bleu_tokenizer!r}, but must be one of sacrebleu's "
                "tokenizers, such as 13a, intl, zh or char."
            ) from None
        except (ImportError, RuntimeError) as error:
            reason = " ".join(str(error).split())
            raise UsageError(f"model.bleu_tokenizer={bleu_tokenizer} fails: {reason}") from error
        self._bleu_tokenizer, self._warned = bleu_tokenizer, False
        self.embedding = nn.Embedding(len(self.tokenizer), width)
        self.encoder, self.decoder = (
            Encoder(width, layers, dropout),
            Decoder(width, layers, dropout),
        )
        self.classifier = nn.Linear(width, len(self.tokenizer))
        if init == "small":
            self._start_small()
            return
        for name, parameter in self.named_parameters():
            if "bias_hh" in name:
                nn.init.zeros_(parameter)
            elif not name.endswith(("attention.bias", "attention.gain")):
                nn.init.uniform_(parameter, -0.1, 0.1)

    @torch.no_grad()
    def _start_small(self) -> None:
        """Let each word through at full strength, or attention takes epochs to find the source."""
        attention = self.decoder.attention
        attention.gain.fill_(2)
        for linear in (attention.query, attention.key, self.classifier):
            linear.weight.mul_(2)
        for layer in self.modules():
            if isinstance(layer, nn.LSTM):
                weights, _, biases, _ = layer.parameters()
                weights.mul_(2)
                # The input, forget, cell and output gates: open, and forgetful.
                biases.view(4, -1).add_(torch.tensor([[1], [-2], [0], [1]]))

    def encode(self, source: Tensor) -> Memory:
        padding = source == PAD
        return self.decoder.attention.remember(
            self.encoder(self.embedding(source), padding), padding
        )

    def loss(self, batch: Any) -> tuple[Tensor, int]:
        return self._loss(self.encode(batch["source"]), batch["target"]), len(batch["target"])

    def _loss(self, memory: Memory, target: Tensor) -> Tensor:
        outputs, wanted = self.decoder(self.embedding(target[:, :-1]), memory)[0], target[:, 1:]
        loss = functional.cross_entropy(
            widened(self.classifier(outputs.flatten(0, 1))),
            wanted.flatten(),
            ignore_index=PAD,
            reduction="sum",
            label_smoothing=self.label_smoothing,
        )
        self.log("token_loss", loss, (wanted != PAD).sum())
        return loss

    def statistics(self, batch: Any) -> Mapping[str, Any]:
        memory = self.encode(batch["source"])
        score = self._bleu.corpus_score(self._translate(memory), [batch["reference"]])
        sums = {"ngrams": np.array([*score.counts, *score.totals, score.sys_len, score.ref_len])}
        sums["references"] = self._kinds_of_reference(batch["reference"])
        return {**sums, "loss": self._loss(memory, batch["target"])} if "target" in batch else sums

    def _kinds_of_reference(self, references: list[str]) -> np.ndarray:
        """Count those whose words BLEU's tokenizer cannot tell apart, and those with a 4-gram."""
        split = [self._bleu.tokenizer(text).split() for text in references]
        by_words = self._bleu_tokenizer in ("13a", "intl", "none", "zh")
        joined = [any(len(_UNSPACED.findall(word)) > 1 for word in words) for words in split]
        return np.array([by_words * sum(joined), sum(len(words) > 3 for words in split)])

    def _doubt_about_bleu(self, totals: Mapping[str, Any]) -> str | None:
        joined, long = totals["references"].tolist()
        if joined * 2 > totals["examples"]:
            return (
                f"The references have no spaces between words, and BLEU's tokenizer, "
                f"{self._bleu_tokenizer}, does not split them, so BLEU will be near 0. Set "
                "model.bleu_tokenizer=zh for Chinese, or model.bleu_tokenizer=char."
            )
        if not long:
            return (
                "No reference has four words, so BLEU is 0 even for perfect translations. "
                "Set model.bleu_tokenizer=char, or eval.metric=loss."
            )
        return None

    def scores(self, totals: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self._warned and (doubt := self._doubt_about_bleu(totals)):
            self._warned = True
            log.warning(doubt)
        *grams, ours, theirs = totals["ngrams"].tolist()
        bleu = self._bleu.compute_bleu(grams[:4], grams[4:], ours, theirs, smooth_method="exp")
        self._bleu.num_refs = 1  # unset on a rank that had no work
        loss = {"loss": totals["loss"] / totals["examples"]} if "loss" in totals else {}
        return {**loss, "bleu": bleu.score, "signature": str(self._bleu.get_signature())}

    def inputs(self, files: list[str]) -> Sentences:
        return Sentences(files, self.tokenizer)

    def predict(self, batch: Any) -> list[str]:
        return self._translate(self.encode(batch["source"]))

    def export(self, folder: Path) -> Sequence[str]:
        self.tokenizer.export(folder)
        return []

    def _translate(self, memory: Memory) -> list[str]:
        tokens = (~memory.padding).sum(1) - 2
        limits = torch.where(tokens > 0, 2 * tokens + 10, 0)
        return [self.tokenizer.decode(ids) for ids in self.best_tokens(memory, limits)]

    def best_tokens(self, memory: Memory, limits: Tensor) -> list[list[int]]:
        states: list[Any] = []

        def advance(tokens: Tensor, parents: Tensor, remaining: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal memory, states
            if len(remaining) < len(memory.keys):
                memory = Memory(*(part[remaining] for part in memory))
            states = [(hidden[:, parents], cell[:, parents]) for hidden, cell in states]
            outputs, weights, states = self.decoder(
                self.embedding(tokens.reshape(-1, 1)), memory, states
            )
            return self.classifier(outputs).float().log_softmax(2).view(*tokens.shape, -1), weights

        return self.search.run(advance, limits)
