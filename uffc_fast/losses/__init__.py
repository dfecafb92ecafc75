"""The loss terms. `y` is the whole output, `t` the true image; every term is a mean."""
