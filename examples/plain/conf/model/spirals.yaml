_target_: spirals.Classifier
width: 64
