"""Log-mel features, as Kaldi or as Lingvo computes them."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hvdtrain import UsageError
from hvdtrain.recipes.settings import (
    check_choice,
    check_count,
    check_number,
    check_switch,
    is_number,
    require,
)

_WINDOW_SECONDS = 0.025
_PRE_EMPHASIS = 0.97


@dataclass(frozen=True)
class Features:
    """`stored` is true if the training set's features came with it.

    `extractor` is what made them, if they are of a kind that is not computed here, such as MFCCs.
    """

    style: str = "kaldi"
    sample_rate: int = 16000
    bins: int = 80
    shift: float = 0.01
    normalize: bool = False
    stored: bool = False
    extractor: str | None = None

    def __post_init__(self) -> None:
        check_choice("style", self.style, ("kaldi", "lingvo"))
        check_number("sample_rate", self.sample_rate, least=2000)
        check_count("bins", self.bins)
        is_shift = is_number(self.shift) and self.hop >= 1
        require(is_shift, "shift", self.shift, "a time in seconds, at least one sample long")
        check_switch("normalize", self.normalize)

    @property
    def kind(self) -> str:
        return self.extractor or f"{self.style} log-mel"

    def check_computable(self, context: str) -> None:
        if self.extractor:
            raise UsageError(
                f"{context}: the model takes {self.extractor} features, and only log-mel ones are "
                "computed here. Store them with lhotse, and name those cuts as data.val.path."
            )

    @property
    def hop(self) -> int:
        return int(self.sample_rate * self.shift + 1e-6)

    def frames(self, samples: int) -> int:
        if self.style == "lingvo":
            return -(-samples // self.hop) + 1
        return max(1, (samples + self.hop // 2) // self.hop)

    def of(self, audio: np.ndarray) -> Tensor:
        """Return (frames, bins) for samples between -1 and 1 at `sample_rate`."""
        width, count = int(self.sample_rate * _WINDOW_SECONDS), self.frames(len(audio))
        size, audio = 2 ** (width - 1).bit_length(), audio if len(audio) else np.zeros(1, "f")
        if self.style == "lingvo":
            samples = torch.from_numpy(np.pad(audio * 32768, (0, width + self.hop)))
            frames = (samples[1:] - _PRE_EMPHASIS * samples[:-1]).unfold(0, width, self.hop)
            spectrum = torch.fft.rfft(frames[: count - 1] * torch.hann_window(width), 2 * size)
            energies = spectrum.abs() @ _mel_filters(self, 2 * size, 125)
            return torch.cat([energies.clamp_(min=1).log_(), torch.zeros(1, self.bins)])
        edges = (max(0, width // 2 - self.hop // 2), width + self.hop)
        frames = torch.from_numpy(np.pad(audio, edges, "symmetric")).unfold(0, width, self.hop)
        frames = frames[:count] - frames[:count].mean(1, keepdim=True)
        frames -= _PRE_EMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], 1)
        spectrum = torch.fft.rfft(frames.mul_(_povey(width)), size)
        energies = (spectrum.real.square() + spectrum.imag.square()) @ _mel_filters(self, size, 20)
        return energies.clamp_(min=torch.finfo(torch.float32).eps).log_()

    def normalised(self, frames: Tensor) -> Tensor:
        if not self.normalize:
            return frames
        deviation, mean = torch.std_mean(frames, 0, correction=0)
        return (frames - mean) / deviation.clamp(min=1e-3)


@functools.cache
def _povey(width: int) -> Tensor:
    return torch.hann_window(width, periodic=False).pow(0.85)


@functools.cache
def _mel_filters(features: Features, size: int, lowest: float) -> Tensor:
    """Triangles that are evenly spaced in mels, up to 400 Hz below the Nyquist frequency."""

    def mels(hertz: float | np.ndarray) -> np.ndarray:
        return 1127 * np.log1p(np.asarray(hertz) / 700)

    rate = features.sample_rate
    edges, step = np.linspace(mels(lowest), mels(rate / 2 - 400), features.bins + 2, retstep=True)
    distances = np.abs(mels(np.fft.rfftfreq(size, 1 / rate))[:, None] - edges[1:-1])
    return torch.from_numpy(np.maximum(0, 1 - distances / step)).float()
