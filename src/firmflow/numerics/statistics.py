"""Statistics that outliers do not affect."""

import numpy as np

MEDIAN_TO_STD = 1.4826
"""A centred normal variable's standard deviation over the median of its magnitude."""


def compute_robust_std(values: np.ndarray) -> float:
    """The standard deviation of `values` about zero, from their median magnitude."""
    return MEDIAN_TO_STD * float(np.median(np.abs(values)))
