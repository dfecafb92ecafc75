"""Scores that compare two sets of Inception features, [N, D] each."""

import warnings

import numpy as np
import torch
from torch import Tensor

from uffc_fast.metrics.networks import extra

ENOUGH_PAIRS = 2048  # the features' dimension


def _covariance_factor(features: Tensor) -> Tensor:
    centred = (features - features.mean(0)) / (len(features) - 1) ** 0.5
    return torch.linalg.qr(centred, mode="r").R


def fid(real: Tensor, fake: Tensor) -> float:
    """Heusel et al. (2017), in float64.

    With covariances A'A and B'B, the trace of their product's root is the sum of the singular
    values of AB'. That stays exact with fewer samples than dimensions.
    """
    real, fake = real.double(), fake.double()
    a, b = _covariance_factor(real), _covariance_factor(fake)
    of_means = (real.mean(0) - fake.mean(0)).square().sum()
    of_covariances = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(0.0, float(of_means + of_covariances))


def u_ids(real: Tensor, fake: Tensor) -> float:
    """Zhao et al. (ICLR 2021): the share that a linear SVM fitted to both sets gets wrong."""
    features = torch.cat((real, fake)).numpy()
    labels = np.repeat([1, 0], [len(real), len(fake)])
    with warnings.catch_warnings(action="ignore"):
        svm = extra("sklearn.svm").LinearSVC(dual=False).fit(features, labels)
        return 1 - svm.score(features, labels)
