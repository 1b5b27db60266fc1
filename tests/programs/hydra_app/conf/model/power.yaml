_target_: models.Power
exponent: ${size}
