# What the MAE's priors add: `python -m bench.compare TRAIN VAL --table bench/priors.yaml`.
scales:
  small:
    settings:
      {preset: tiny-lama, batch: 4, lr: 5e-3, steps: 300, decay_steps: 300, val_every: 100, val_images: 8}
    scored: {1: 64}
  paper:
    settings: {preset: far, steps: 200000, val_every: 2000}
    scored: {1: 2048, 2: 512}

variants:
  no priors: {settings: {model.prior_features: false, model.prior_attention: 0}}
  features only: {settings: {model.prior_features: true, model.prior_attention: 0}}
  attention only: {settings: {model.prior_features: false, model.prior_attention: 8}}
  both: {settings: {model.prior_features: true, model.prior_attention: 8}}
