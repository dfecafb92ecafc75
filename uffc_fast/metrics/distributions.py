"""Scores that compare two sets of Inception features, [N, D] each."""

import warnings

import numpy as np
import torch
from torch import Tensor

from uffc_fast.metrics.networks import extra

ENOUGH_PAIRS = 2048  # the features' dimension


def fid(real: Tensor, fake: Tensor) -> float:
    """Heusel et al. (2017), in float64.

    With covariances A'A and B'B, the trace of their product's root is the sum of the singular
    values of AB'. That stays exact with fewer samples than dimensions.
    """
    real, fake = real.double(), fake.double()
    a, b = (
        torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (real, fake)
    )
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(0.0, float((real.mean(0) - fake.mean(0)).square().sum() + spread))


def u_ids(real: Tensor, fake: Tensor) -> float:
    """Zhao et al. (ICLR 2021): the share that a linear SVM fitted to both sets gets wrong."""
    features, labels = torch.cat((real, fake)).numpy(), np.repeat([1, 0], [len(real), len(fake)])
    with warnings.catch_warnings(action="ignore"):
        return 1 - extra("sklearn.svm").LinearSVC(dual=False).fit(features, labels).score(
            features, labels
        )
