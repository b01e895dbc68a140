train: {_target_: phased.Points}
val: {_target_: phased.Points, count: 21}
