"""Orthonormal transforms of patches, ordered by frequency. White noise has equal power in every coefficient."""

import numpy as np

BLOCK_SIZE = 8
GROUP_SIZE = 16
_MIN_GROUP_SIZE = 4

_INDICES = np.arange(BLOCK_SIZE)
_COSINES = np.cos(np.pi * _INDICES[:, None] * (_INDICES + 0.5) / BLOCK_SIZE) * np.sqrt(
    (2 - (_INDICES[:, None] == 0)) / BLOCK_SIZE
)
_RADII = np.hypot(_INDICES[:, None], _INDICES).ravel()
_ORDER = _RADII.argsort(kind="stable")
_BASIS = np.kron(_COSINES, _COSINES)[_ORDER]
RADII = _RADII[_ORDER]

# Patches' values and their coefficients, each (n, C, k). The first coefficient is the mean, and is unused.
type TransformedPatches = tuple[np.ndarray, np.ndarray]


def transform_blocks(blocks: np.ndarray) -> TransformedPatches:
    """The cosine transform of complete blocks, (n, C, BLOCK_SIZE, BLOCK_SIZE), at the frequencies `RADII`."""
    values = blocks.reshape(len(blocks), -1, BLOCK_SIZE**2)
    return values, (_subtract_first_value(values).reshape(-1, BLOCK_SIZE**2) @ _BASIS.T).reshape(values.shape)


def transform_groups(patches: np.ndarray) -> TransformedPatches | None:
    """The measured pixels nearest to each patch's centre, in the eigenvectors of a scene's covariance there.

    A group has `GROUP_SIZE` pixels where the patches allow it. It returns None if too few are measured.
    """
    points = np.indices(patches.shape[2:]).reshape(2, -1).T
    radial_order = np.square(points - points.mean(0)).sum(1).argsort(kind="stable")
    patches = patches.reshape(*patches.shape[:2], -1)
    is_missing = np.isnan(patches[:, 0])[:, radial_order]
    counts = (~is_missing).sum(1)
    k = min(GROUP_SIZE, int(np.quantile(counts[counts > 0], 0.75))) if counts.any() else 0
    if k < _MIN_GROUP_SIZE:
        return None
    complete_indices = np.flatnonzero(counts >= k)
    pixel_indices = radial_order[is_missing[complete_indices].argsort(1, kind="stable")[:, :k]]
    values = patches[complete_indices[:, None], :, pixel_indices].swapaxes(1, 2)
    return values, _subtract_first_value(values) @ _compute_eigenbasis(
        points[pixel_indices if is_missing.any() else pixel_indices[:1]]
    )


def _compute_eigenbasis(points: np.ndarray) -> np.ndarray:
    """For (n, k, 2) points, the eigenvectors of a power law's covariance, −distance^1.5 minus its means."""
    covariance = -(
        sum(np.square(axis[:, None] - axis[..., None]) for axis in np.moveaxis(points, 2, 0)) ** 0.75
    )
    for axis in (1, 2):
        covariance -= covariance.mean(axis, keepdims=True)
    # This makes the mean the first coefficient, as in the cosine transform.
    covariance += np.trace(covariance, axis1=1, axis2=2)[:, None, None]
    return np.linalg.eigh(covariance)[1][..., ::-1]


def _subtract_first_value(values: np.ndarray) -> np.ndarray:
    """Without this, rounding would give a constant some noise."""
    return values - values[..., :1]
