# The variants that `python -m bench.compare` trains. `settings` are those of `uffc train`.
scales:
  small: # what two CPU cores allow
    settings:
      preset: tiny
      batch: 4
      lr: 5e-3
      steps: 400
      decay_steps: 400
      val_every: 100
      val_images: 24
      loss: {adversarial: 1, feature_matching: 10}
    scored: {1: 64, 2: 12, 4: 4} # times the training size: how many photos
  paper: # for a GPU and the full datasets
    settings: {preset: uffc, steps: 200000, val_every: 2000}
    scored: {1: 2048, 2: 512, 4: 128}

variants:
  uffc: {seeds: 3}
  ffc: {seeds: 3, settings: {model.unit: ffc}}
  ffc without SE: {settings: {model.unit: ffc, model.equalize: false}}
  inflated ffc: {settings: {model.unit: inflated-ffc}}
  spatial: {settings: {model.unit: spatial}}
  no range transform: {settings: {model.range_transform: false}}
  no position map: {settings: {model.position_map: false}}
  no dynamic skip: {settings: {model.dynamic_skip: false}}
  no AdaClip: {settings: {model.adaclip: false}}
  no SE: {settings: {model.equalize: false}}
  uffc as published: {settings: {gentle_start: false, outer_tap_rate: 1}}
