train: {_target_: spirals.Spirals, count: 1000, seed: 1}
val: {_target_: spirals.Spirals, count: 200, seed: 2}
