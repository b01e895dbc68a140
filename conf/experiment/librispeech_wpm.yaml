# @package _global_
# Lingvo's Librispeech960Wpm. Needs data.root, the unpacked LibriSpeech folder.
defaults:
  - /experiment/librispeech_grapheme@_global_

model:
  embedding: 96
  units:
    kind: pieces
    path: null # Lingvo's list of pieces; by default they are learnt from the transcripts
    size: 16328
    max_length: 140
train:
  epochs: 108
