"""The fraction of the noise variance that remains after clipping.

With x at z standard deviations above the lower limit, the clipped value's mean lies m = z·Φ(z) + φ(z)
above that limit and its variance is (1 + z²)·Φ(z) + z·φ(z) − m², in the same units. A patch's mean gives m.
"""

import math

import numpy as np

# Below half a deviation outside the limit, too little noise is left to be scaled back up.
_Z = np.linspace(-0.5, 5, 111)
_CDF = np.array([math.erfc(-z / math.sqrt(2)) / 2 for z in _Z])
_DENSITY = np.exp(-(_Z**2) / 2) / math.sqrt(2 * math.pi)
_MEAN = _Z * _CDF + _DENSITY
_VARIANCE = (1 + _Z**2) * _CDF + _Z * _DENSITY - _MEAN**2


def compute_margins(values: np.ndarray) -> np.ndarray:
    """How far each patch's mean, of (n, C, k), is above the lower and below the upper limit: (2, n, C).

    An extreme that occurs only once or twice is not a limit, and has an infinite margin.
    """
    means = values.mean(2)
    return np.stack(
        [
            np.abs(means - limit) if np.count_nonzero(values == limit) > 4 else np.full_like(means, np.inf)
            for limit in (values.min(), values.max())
        ]
    )


def get_variance_fraction(margins: np.ndarray, sigma: float) -> np.ndarray:
    """The fraction of σ² that clipping leaves, (n, C), for the `margins` of each patch."""
    return np.interp(margins / sigma, _MEAN, _VARIANCE).prod(0) if sigma > 0 else np.ones(margins.shape[1:])
