"""snowfall's TDNN-LSTM, trained by LF-MMI with a learned phone bigram, or by CTC."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.data.transfer import sent
from hvdtrain.recipes.recurrent import lstm
from hvdtrain.recipes.settings import (
    check_choice,
    check_count,
    check_fraction,
    check_limit,
    check_number,
    require,
)
from hvdtrain.recipes.speech.decoder import Decoder
from hvdtrain.recipes.speech.forward_backward import denominator, numerator
from hvdtrain.recipes.speech.frames import Frames
from hvdtrain.recipes.speech.graphs import NEVER, Graphs
from hvdtrain.recipes.speech.recognizer import Recognizer
from hvdtrain.recipes.speech.vocabulary import Phones

_EXPORTED_LM = "lm.arpa"


class Bigram(nn.Module):
    def __init__(self, phones: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.zeros(phones))
        self.next = nn.Parameter(torch.zeros(phones, phones + 1))

    def forward(self) -> Tensor:
        """Return log P(column | row), where row 0 is the start and column 0 the end."""
        first = nn.functional.pad(self.first.log_softmax(0), (1, 0), value=NEVER)
        return torch.cat([first[None], self.next.log_softmax(1)])


class _AlongTime(nn.Conv1d):
    """Convolves (batch, time, channels) as a channels-last image, which needs no transposing."""

    def forward(self, x: Tensor) -> Tensor:
        image, weight, stride = x.mT[:, :, None], self.weight[:, :, None], (1, self.stride[0])
        return nn.functional.conv2d(image, weight, self.bias, stride, (0, 1))[:, :, 0].mT


class TdnnLstm(Recognizer):
    """Its count is utterances. `units` is for the datasets, which make `vocabulary` of it."""

    vocabulary: Phones

    def __init__(
        self,
        features: Mapping[str, Any],
        vocabulary: Mapping[str, Any],
        units: Mapping[str, Any] | None = None,
        width: int = 500,
        layers: int = 5,
        dropout: float = 0.2,
        criterion: str = "mmi",
        denominator_scale: float = 1.0,
        lm: str | None = None,
        lm_weight: float = 1.0,
        beam: float = 20.0,
    ) -> None:
        super().__init__(features, vocabulary)
        wanted = "lexicon, since this model predicts phones"
        require(isinstance(self.vocabulary, Phones), "model.units.kind", vocabulary["kind"], wanted)
        check_count("model.width", width)
        check_count("model.layers", layers, least=0)
        check_fraction("model.dropout", dropout)
        check_choice("model.criterion", criterion, ("mmi", "ctc"))
        check_number("model.denominator_scale", denominator_scale, least=0)
        check_number("model.lm_weight", lm_weight, least=0)
        check_limit("model.beam", beam)
        self.stride, phones = vocabulary["stride"], len(self.vocabulary.lexicon.phones)
        self.convolutions = nn.ModuleList(
            _AlongTime(inputs, width, 3, stride, padding=1)
            for inputs, stride in ((self.features.bins, 1), (width, 1), (width, self.stride))
        )
        self.layers = nn.ModuleList(lstm(width, width) for _ in range(layers))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width, affine=False) for _ in range(3 + layers))
        self.dropout, self.output = nn.Dropout(dropout), nn.Linear(width, phones + 1)
        self.bigram = Bigram(phones) if criterion == "mmi" else None
        self.denominator_scale = denominator_scale
        self._lm = Path(lm).expanduser() if lm else None
        if self._lm and self._lm.is_dir():
            self._lm /= _EXPORTED_LM
        self._decoder = Decoder(self.vocabulary, self._lm, lm_weight, beam)

    def encode(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Return log-probabilities (batch, time, classes), and the lengths to score."""
        x, norms = batch["features"], iter(self.norms)
        frames = Frames(batch["frames"], x.shape[1], x.device)
        for number, convolution in enumerate(self.convolutions):
            frames = frames.strided(self.stride) if number == 2 else frames
            x = frames.normalised(next(norms), convolution(x).relu())  # type: ignore[arg-type]
        for layer in self.layers:
            x = x + self.dropout(frames.normalised(next(norms), layer(x)[0]))  # type: ignore[arg-type]
        lengths = sent([max(1, count // self.stride) for count in batch["frames"]], x.device)
        return self.output(x).float().log_softmax(2), lengths

    def objective(self, encoded: tuple[Tensor, Tensor], targets: Graphs) -> tuple[Tensor, Tensor]:
        scores, lengths = encoded
        bigram = self.bigram() if self.bigram else None
        totals = numerator(scores, lengths, targets, bigram)
        # Only an evaluation set has transcripts that do not fit. A NaN must stay, to be reported.
        fits = ~(totals < NEVER / 2)
        if bigram is not None:
            totals = totals - self.denominator_scale * denominator(scores, lengths, bigram)
        loss = -torch.where(fits, totals, 0).sum()
        self.log("frame_loss", loss, (lengths * fits).sum())
        return loss, fits.sum()

    def transcribe(self, encoded: tuple[Tensor, Tensor], frames: list[int]) -> list[list[str]]:
        rows = zip(encoded[0].cpu().numpy(), encoded[1].tolist(), strict=True)
        return [self._decoder.words(scores[:length]) for scores, length in rows]

    def export(self, folder: Path) -> Sequence[str]:
        if not self._lm:
            return []
        shutil.copyfile(self._lm, folder / _EXPORTED_LM)
        return ["lm"]
