"""The sliced Wasserstein distance: W₁ between the projections of two samples, averaged over directions."""

import torch.nn.functional as F
from torch import Tensor


def compute_sliced_wasserstein(samples: Tensor, reference: Tensor, directions: Tensor) -> float:
    """Return the distance. `samples` is (N, n), `reference` (kN, n), and `directions` (D, n), of any norm."""
    actual, expected = ((F.normalize(directions) @ x.T).sort().values for x in (samples, reference))
    return (actual[..., None] - expected.unflatten(1, (len(samples), -1))).abs().mean().item()
