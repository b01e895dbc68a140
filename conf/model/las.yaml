_target_: hvdtrain.recipes.speech.ListenAttendSpell
units:
  kind: graphemes
  max_length: 620
width: 1024
layers: 4
beam: 8
