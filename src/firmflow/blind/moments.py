"""The Helgason–Ludwig conditions on the sinogram p of an object that lies within the detector.

With the axis at c and a polynomial Pₖ of degree and parity k, the moment

    mₖ(θ) = Σₛ Pₖ(s − c)·p(s, θ)

has only the harmonics k, k − 2, … of θ. No image explains the remainder, so it measures the noise and the
error of the model together. The polynomials are orthonormal, so white noise keeps its σ.
"""

import math

import numpy as np

from firmflow.blind.sinograms import find_complete_views, find_object_extent, interpolate_missing_rays

_MAX_ORDER_COUNT = 32
# Higher orders oscillate too fast for the detector's sampling.
_ORDERS_PER_DETECTOR = 0.25
_MIN_RESIDUAL_COUNT = 3
_WINDOW_PADDING = 3
_MAX_ITERATIONS = 25
_CENTRE_TOLERANCE = 0.003
_MIN_LIKELIHOOD_STATISTIC = 25.0
# The data of the bilinear operator itself are inconsistent by up to this multiple of the object's mean value.
_DISCRETISATION_ERROR = 0.1


class MomentConditions:
    """The conditions on one sinogram, (detectors, views), with `angles` in degrees and NaN at missing rays.

    Attributes:
        residual_counts: For each order k, the number of independent conditions. It is empty if there are none.
    """

    def __init__(self, sinogram: np.ndarray, angles: np.ndarray) -> None:
        self._is_complete = find_complete_views(sinogram)
        self._sinogram = interpolate_missing_rays(sinogram[:, self._is_complete])
        angles = angles[self._is_complete]
        self.residual_counts = np.zeros(0, int)
        if len(angles) <= _MIN_RESIDUAL_COUNT or len(sinogram) < 3:
            return
        self._extent = find_object_extent(self._sinogram)
        order_count = min(
            _MAX_ORDER_COUNT,
            len(angles) - _MIN_RESIDUAL_COUNT,
            int(_ORDERS_PER_DETECTOR * (self._extent[1] - self._extent[0])),
        )
        self.residual_counts = len(angles) - 1 - np.arange(order_count)
        self._radians = np.deg2rad(angles)
        self._harmonics = [_build_harmonic_basis(self._radians, parity, order_count) for parity in (0, 1)]

    @property
    def is_empty(self) -> bool:
        """Whether there are too few views or detectors for a test. The methods then must not be called."""
        return len(self.residual_counts) < 2

    @property
    def discretisation_std(self) -> float:
        """An upper bound on the inconsistency that exact data have without noise."""
        return _DISCRETISATION_ERROR * np.abs(self._sinogram).max() / (self._extent[1] - self._extent[0])

    def measure_variances(self, centre: float) -> np.ndarray:
        """The mean squared residual of each order, in the squared units of p."""
        (residuals,) = self._compute_residuals(self._sinogram[None], centre)
        return np.square(residuals).sum(1) / self.residual_counts

    def synthesise_residuals(self, centre: float, weights: np.ndarray) -> np.ndarray:
        """The sinogram, zero in incomplete views, whose moments are each order's residual times its weight."""
        (residuals,) = self._compute_residuals(self._sinogram[None], centre)
        polynomials = self._build_polynomials(centre)
        sinogram = np.zeros((len(polynomials), len(self._is_complete)))
        # A window that the detector cuts on one side leaves even and odd polynomials slightly correlated.
        sinogram[:, self._is_complete] = np.linalg.pinv(polynomials.T, 0.3) @ (weights[:, None] * residuals)
        return sinogram

    def measure_inconsistency(self, centre: float) -> float:
        """The root mean square of the residuals, in the units of p."""
        return math.sqrt(np.average(self.measure_variances(centre), weights=self.residual_counts))

    def fit_centre(self) -> float:
        """Minimise the residuals by Gauss–Newton. Each order has its own variance, since its errors differ."""
        detector_count = len(self._sinogram)
        centre = min(detector_count // 2, self._fit_centre_of_mass(), key=self.measure_inconsistency)
        sinograms = np.stack([self._sinogram, np.gradient(self._sinogram, axis=0)])
        for _ in range(_MAX_ITERATIONS):
            residuals, slopes = self._compute_residuals(sinograms, centre)
            variances = np.square(residuals).sum(1) / self.residual_counts
            if not variances.any():
                break
            weights = 1 / np.maximum(variances, np.median(variances) + 1e-9 * variances.max())
            if not (information := weights @ np.square(slopes).sum(1)):
                break
            step = -(weights @ (residuals * slopes).sum(1)) / information
            centre = float(np.clip(centre + step, 0, detector_count - 1))
            if abs(step) < _CENTRE_TOLERANCE:
                break
        return centre

    def is_significantly_better(self, centre: float, other_centre: float) -> bool:
        """A likelihood-ratio test. The window moves with the axis, so its noise grows with the residual count."""
        variances, other_variances = (
            self.measure_variances(value) + self.discretisation_std**2 + 1e-300
            for value in (centre, other_centre)
        )
        statistic = self.residual_counts @ np.log(other_variances / variances)
        return bool(statistic > _MIN_LIKELIHOOD_STATISTIC + 3 * math.sqrt(self.residual_counts.sum()))

    def _fit_centre_of_mass(self) -> float:
        """The first moment about detector 0 is c·m₀ + a·cos θ + b·sin θ."""
        detectors = np.arange(len(self._sinogram))
        mass = np.full_like(self._radians, self._sinogram.sum(0).mean())
        design = np.stack([mass, np.cos(self._radians), np.sin(self._radians)], 1)
        return float(np.linalg.lstsq(design, detectors @ self._sinogram)[0][0].clip(0, detectors[-1]))

    def _build_polynomials(self, centre: float) -> np.ndarray:
        """Pₖ, (detectors, orders), which is zero outside a symmetric window around the object."""
        radius = max(centre - self._extent[0], self._extent[1] - centre) + _WINDOW_PADDING
        positions = (np.arange(len(self._sinogram)) - centre) / radius
        is_inside = np.abs(positions) <= 1
        chebyshev = np.cos(np.arccos(positions[is_inside, None]) * np.arange(len(self.residual_counts)))
        polynomials = np.zeros((len(positions), chebyshev.shape[1]))
        for parity in 0, 1:
            polynomials[is_inside, parity::2] = np.linalg.qr(chebyshev[:, parity::2]).Q
        return polynomials

    def _compute_residuals(self, sinograms: np.ndarray, centre: float) -> np.ndarray:
        """From (N, detectors, views) to (N, orders, views)."""
        moments = self._build_polynomials(centre).T @ sinograms
        orders = np.arange(moments.shape[1])
        for parity, harmonics in enumerate(self._harmonics):
            is_allowed = np.arange(harmonics.shape[1]) <= orders[parity::2, None]
            moments[:, parity::2] -= (moments[:, parity::2] @ harmonics * is_allowed) @ harmonics.T
        return moments


def _build_harmonic_basis(radians: np.ndarray, parity: int, order_count: int) -> np.ndarray:
    """Orthonormal columns, (views, n). The first k + 1 span the harmonics of an order k that has `parity`."""
    phases = radians[:, None] * np.arange(parity, max(order_count, 2), 2)
    harmonics = np.stack([np.sin(phases), np.cos(phases)], -1).reshape(len(radians), -1)
    return np.linalg.qr(harmonics[:, 1 - parity :]).Q
