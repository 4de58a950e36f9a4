"""How well a kernel explains an averaged spectrum P, whose logarithm is taken as Gaussian about that of

    M(f) = |K(f)|²·S(f) + N,    log S = a(θ) − b(θ)·log|f| − 4π²s·|f|².

The scene S is a power law whose height and slope vary smoothly with direction, blurred as every photograph
is by a variance of s pixels². The noise N is white except for JPEG's effects: it removes high frequencies, and
adds noise along the axes. All are fitted with the kernel's parameters by Gauss–Newton, under weak priors.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from firmflow.blind.periodogram import Periodogram

# In pixels.
_FINITE_DIFFERENCE_STEP = 0.02
# The model's own error, and not the number of frequencies, limits the fit. The data count as 500 values.
_PRIOR_WEIGHT = 1 / 500


class LikelihoodFit(NamedTuple):
    """The mean squared error of log M plus the prior's penalty, and the unknowns that attain it."""

    cost: float
    parameters: np.ndarray
    weights: np.ndarray
    residual: np.ndarray


class Likelihood:
    """The model of the module, for one spectrum and the noise σ in each value, if that is known."""

    def __init__(self, spectrum: Periodogram, sigma: float | None) -> None:
        self.spectrum = spectrum
        # Below this the window's leakage would be mistaken for the scene.
        floor = (3e-4 * spectrum.value_range) ** 2
        self._log_power = np.log(spectrum.power / floor + 1)
        radius, angle = np.hypot(*spectrum.frequencies), np.arctan2(*spectrum.frequencies)
        log_decay = -np.log(radius / 0.1)
        harmonics = [harmonic(2 * k * angle) for k in (1, 2, 3, 4) for harmonic in (np.cos, np.sin)]
        # Each term of log S and of log N, with its prior's mean and standard deviation.
        scene = [
            (np.ones_like(radius), 0, math.inf),
            (log_decay, 2.5, 0.4),
            (-((2 * np.pi * radius) ** 2), 0.1, 0.1),
            *((harmonic, 0, 0.7) for harmonic in harmonics),
            *((harmonic * log_decay, 0, 0.15) for harmonic in harmonics[:2]),
        ]
        log_noise_power = math.log((sigma or 0) ** 2 * spectrum.noise_gain / floor + 1)
        noise = [
            (np.ones_like(radius), log_noise_power, math.inf if sigma is None else 2),
            *((np.tanh((radius - edge) / 0.08) / 2 + 0.5, 0, 1) for edge in (0.25, 0.38)),
            (np.cos(4 * angle), 0, 0.5),
        ]
        self._scene, self._noise = (np.array([term[0] for term in terms]) for terms in (scene, noise))
        self._mean, prior_std = np.array([term[1:] for term in scene + noise]).T
        self._precision = _PRIOR_WEIGHT / prior_std**2
        self._initial_weights = self._mean.copy()
        self._initial_weights[0] = (self._log_power - self._mean[1] * log_decay)[
            radius <= np.quantile(radius, 0.03)
        ].mean()
        self._initial_weights[len(scene)] = np.quantile(self._log_power, 0.25)

    def fit_scene(self, kernel: np.ndarray) -> LikelihoodFit:
        """The best scene and noise for a given kernel."""
        return self.fit_kernel(lambda _: kernel, np.empty(0))

    def fit_kernel(
        self, make_kernel: Callable[[np.ndarray], np.ndarray], parameters: np.ndarray, iterations: int = 12
    ) -> LikelihoodFit:
        """The local optimum nearest to `parameters`, which are in pixels and are passed to `make_kernel`."""

        def compute_log_transfer(values: np.ndarray) -> np.ndarray:
            return np.log(self.spectrum.compute_kernel_power(make_kernel(values)))

        parameter_count, log_transfer = len(parameters), compute_log_transfer(parameters)
        best = self._evaluate_fit(parameters, self._initial_weights, log_transfer)
        # The scene is fitted first, so that the kernel does not compensate for the scene's initial error.
        for free_count in (0, parameter_count) if parameter_count else (0,):
            for _ in range(iterations):
                derivatives = [
                    (compute_log_transfer(best.parameters + d) - log_transfer) / _FINITE_DIFFERENCE_STEP
                    for d in _FINITE_DIFFERENCE_STEP * np.eye(parameter_count)[:free_count]
                ]
                step = self._compute_step(best, log_transfer, derivatives)
                for step_length in (1, 0.4, 0.1):
                    parameters = (
                        best.parameters + step_length * step[:free_count] if free_count else best.parameters
                    )
                    trial_log_transfer = compute_log_transfer(parameters) if free_count else log_transfer
                    trial = self._evaluate_fit(
                        parameters, best.weights + step_length * step[free_count:], trial_log_transfer
                    )
                    if trial.cost < best.cost:
                        break
                else:
                    break
                improvement, best, log_transfer = best.cost - trial.cost, trial, trial_log_transfer
                if improvement < 1e-3 * best.cost:
                    break
        return best

    def _compute_log_components(
        self, weights: np.ndarray, log_transfer: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """log(|K|²·S) and log N."""
        split = len(self._scene)
        return log_transfer + weights[:split] @ self._scene, weights[split:] @ self._noise

    def _evaluate_fit(
        self, parameters: np.ndarray, weights: np.ndarray, log_transfer: np.ndarray
    ) -> LikelihoodFit:
        residual = self._log_power - np.logaddexp(*self._compute_log_components(weights, log_transfer))
        cost = np.square(residual).mean() + self._precision @ np.square(weights - self._mean)
        return LikelihoodFit(float(cost), parameters, weights, residual)

    def _compute_step(
        self, fit: LikelihoodFit, log_transfer: np.ndarray, derivatives: list[np.ndarray]
    ) -> np.ndarray:
        """The Gauss–Newton step in the kernel's parameters, then in the terms' weights."""
        signal_fraction = np.exp(
            self._compute_log_components(fit.weights, log_transfer)[0] - (self._log_power - fit.residual)
        )
        jacobian = np.vstack(
            [np.vstack([*derivatives, self._scene]) * signal_fraction, self._noise * (1 - signal_fraction)]
        )
        precision = np.pad(self._precision, (len(derivatives), 0))
        offset = np.pad(fit.weights - self._mean, (len(derivatives), 0))
        curvature = jacobian @ jacobian.T / len(signal_fraction) + np.diag(precision + 1e-5)
        return np.linalg.solve(curvature, jacobian @ fit.residual / len(signal_fraction) - precision * offset)
