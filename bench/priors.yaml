# What the MAE's priors add: `python -m bench.compare TRAIN VAL --table bench/priors.yaml`.
scales:
  small:
    settings: {preset: tiny-lama, batch: 4, steps: 400, decay_steps: 400, val_every: 200, val_images: 8}
    scored: {1: 100}
  paper:
    settings: {preset: far, steps: 200000, val_every: 2000}
    scored: {1: 2048, 2: 512}

variants:
  no priors: {settings: {model.prior_features: false, model.prior_attention: 0}}
  features only: {settings: {model.prior_features: true, model.prior_attention: 0}}
  attention only: {settings: {model.prior_features: false, model.prior_attention: 8}}
  both: {settings: {model.prior_features: true, model.prior_attention: 8}}
