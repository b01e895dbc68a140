_target_: hvdtrain.recipes.speech.TdnnLstm
units:
  kind: lexicon
  path: null # a Kaldi or CMUdict lexicon; by default words are spelt in letters
width: 500
layers: 5
criterion: mmi # or ctc
lm: null # an ARPA file
