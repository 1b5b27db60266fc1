_target_: models.Line
slope: ${size}
