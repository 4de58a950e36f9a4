"""Decide whether neighbouring planes of a stack show nearly the same scene."""

import numpy as np

_MAX_PAIR_COUNT = 8
_MAX_SIDE = 512
# The largest energy of the change between planes, relative to that of the difference between pixels 2 apart.
# Noise alone gives 1, a static scene less, and unrelated planes several times more.
_MAX_ENERGY_RATIO = 1.25


def are_planes_correlated(volume: np.ndarray) -> bool:
    """`volume` is (Z, Y, X), with at least 2 planes and 3 pixels along each side."""
    window = tuple(
        slice(max(0, (side - _MAX_SIDE) // 2), (side + _MAX_SIDE) // 2) for side in volume.shape[1:]
    )
    indices = np.unique(np.linspace(0, len(volume) - 2, _MAX_PAIR_COUNT).astype(int))
    first, second = (volume[indices + shift, *window].astype(float) for shift in (0, 1))
    lateral = (
        np.square(first[:, 2:] - first[:, :-2]).mean() + np.square(first[..., 2:] - first[..., :-2]).mean()
    )
    return bool(np.square(second - first).mean() < _MAX_ENERGY_RATIO * lateral / 2)
