"""Speech recognition: readers, Listen, Attend and Spell, and LF-MMI."""

from hvdtrain.recipes.speech.cuts import LhotseCuts
from hvdtrain.recipes.speech.kaldi import KaldiFolder
from hvdtrain.recipes.speech.las import ListenAttendSpell
from hvdtrain.recipes.speech.librispeech import LibriSpeech
from hvdtrain.recipes.speech.lingvo import LingvoRecords
from hvdtrain.recipes.speech.tdnn_lstm import TdnnLstm

__all__ = [
    "KaldiFolder",
    "LhotseCuts",
    "LibriSpeech",
    "LingvoRecords",
    "ListenAttendSpell",
    "TdnnLstm",
]
