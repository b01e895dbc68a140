_target_: phased.Gan
