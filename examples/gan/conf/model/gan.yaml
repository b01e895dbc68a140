_target_: gan.Gan
