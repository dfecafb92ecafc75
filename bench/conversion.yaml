# What `python -m bench.conversion` trains. `settings` and `continued` are those of `uffc train`.
settings: {val_images: 24}
scored: # the runs are scored at the first size
  - {size: 128, photos: 119, precision: float32}
  - {size: 128, photos: 119, precision: bfloat16}
  - {size: 512, photos: 8, precision: float32}

starts: # each is a `tiny-lama`
  base:
    settings: {}
    seeds: 3
    # A rate at which the units can move, and two thirds of the steps with all of AdaClip.
    continued: {steps: 400, lr: 3e-3, adaclip_warmup: 130}
  deep: # as deep as big-lama and, like it, without equalization or the gentle start
    settings: {steps: 300, lr: 3e-3, gentle_start: false, model.blocks: 18, model.equalize: false}
    seeds: 1
    continued: {steps: 120, adaclip_warmup: 60}
