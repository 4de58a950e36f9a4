"""Stein's unbiased risk estimate (SURE), which scores a denoiser f on y = x + η without x.

    E‖f(y) − x‖² = E[‖f(y) − y‖² + 2·tr(Σ·∂f/∂y)] − tr Σ

The trace is estimated as bᵀ(f(y + εb) − f(y))/ε, with a probe b of covariance Σ: Monte Carlo SURE.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from firmflow.flow.posterior import Estimator
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.training.losses import compute_nominal_error
from firmflow.training.tasks.noisy import NoisyBatch, denoise_measurement

_PROBE_STEP = 0.01
_STD_WEIGHT = 1.0
# The number of standard errors by which a validation must beat the initial weights.
_SIGNIFICANCE = 2.0


class RiskTerms(NamedTuple):
    """f(y), its predicted standard deviation, and the two terms of SURE that depend on f. Each is (B, C, H, W)."""

    mean: Tensor
    std: Tensor
    data_term: Tensor
    divergence_term: Tensor


def compute_risk_terms(estimator: Estimator, batch: NoisyBatch) -> RiskTerms:
    measurement, probe = batch.measurement, batch.probe
    if measurement.clip_direction is not None:
        probe = probe * (measurement.clip_direction == 0)
    mean, std = denoise_measurement(estimator, measurement)
    perturbed_y = measurement.y + _PROBE_STEP * probe
    if measurement.clip_limits is not None:
        # A value that crossed a limit would become clipped, which changes f discontinuously.
        low, high = (expand_for_broadcast(limit, probe) for limit in measurement.clip_limits.unbind(1))
        perturbed_y = perturbed_y.where((low < perturbed_y) & (perturbed_y < high), measurement.y)
    perturbed_mean, _ = denoise_measurement(estimator, replace(measurement, y=perturbed_y))
    divergence_term = 2 / _PROBE_STEP * probe * (perturbed_mean - mean)
    return RiskTerms(mean, std, _compute_data_term(mean, batch), divergence_term)


def compute_sure_loss(estimator: Estimator, batch: NoisyBatch) -> Tensor:
    """Return SURE plus tr Σ, relative to the expected squared error, plus a loss that preserves the std.

    SURE does not involve the std, which would otherwise drift with the features that it is computed from.
    """
    terms = compute_risk_terms(estimator, batch)
    risk = (terms.data_term + terms.divergence_term).flatten(1).mean(1)
    expected_error = compute_nominal_error(batch.measurement, torch.zeros_like(risk))
    std_loss = (terms.std[: len(batch.initial_std)] / batch.initial_std).log().square().mean()
    return (risk / expected_error).mean() + _STD_WEIGHT * std_loss


class SureValidator:
    """Scores weights by a lower bound on their gain over `initial_estimator`, on the same batches at each call.

    SURE itself is too sensitive to σ to give a PSNR, but its difference between two denoisers is not. So the
    score is the PSNR that the initial std predicts, plus that gain.

    Arguments:
        pixel_count: The number of distinct pixels that the batches are cropped from.
    """

    def __init__(self, initial_estimator: Estimator, pixel_count: int) -> None:
        self.initial_estimator, self.pixel_count = initial_estimator, pixel_count
        self._initial_terms: list[RiskTerms] = []

    @torch.no_grad()
    def __call__(self, estimator: Estimator, batches: Sequence[NoisyBatch]) -> tuple[float, list[Tensor]]:
        """Return the score in dB, and each batch's mean."""
        if not self._initial_terms:
            self._initial_terms = [compute_risk_terms(self.initial_estimator, batch) for batch in batches]
        terms = [compute_risk_terms(estimator, batch) for batch in batches]
        statistics = torch.cat(list(map(_compare_terms, terms, self._initial_terms, batches, strict=True)))
        log_error, risk_change, noise_variance, *biases = statistics.mean(0).tolist()
        # The change in SURE errs by 2ηᵀ(f − f₀), and by the sampling of crops and probes.
        sampling_variance = statistics[:, 1].var(correction=0).item() / len(statistics)
        standard_error = math.sqrt(noise_variance / self.pixel_count + sampling_variance)
        risk_bound = risk_change + _SIGNIFICANCE * standard_error + max(biases)
        return 10 * math.log10(4) - 10 / math.log(10) * (log_error + risk_bound), [
            part.mean for part in terms
        ]


def _compare_terms(terms: RiskTerms, initial_terms: RiskTerms, batch: NoisyBatch) -> Tensor:
    """Return (B, 5): the log of the initial squared error, and four statistics in units of that error.

    They are the change in SURE, one pixel's variance of that change, and its error at each of Σ's bounds.
    """
    initial_error = initial_terms.std.square().mean()
    divergence_change = (terms.divergence_term - initial_terms.divergence_term) / initial_error
    statistics = (
        initial_error.log().expand_as(divergence_change),
        (terms.data_term - initial_terms.data_term) / initial_error + divergence_change,
        (2 * batch.noise_std * (terms.mean - initial_terms.mean) / initial_error).square(),
        *(
            expand_for_broadcast(bound - 1, divergence_change) * divergence_change
            for bound in batch.variance_bounds.T
        ),
    )
    return torch.stack([values.flatten(1).mean(1) for values in statistics], 1).cpu()


def _compute_data_term(mean: Tensor, batch: NoisyBatch) -> Tensor:
    """Return (f − y)², or at a clipped value 2σ² times its negative log-likelihood, which has no clipping bias."""
    residual, direction = mean - batch.measurement.y, batch.measurement.clip_direction
    if direction is None:
        return residual.square()
    std = batch.noise_std.clamp_min(1e-6)
    log_likelihood = torch.special.log_ndtr(direction * residual / std)
    return residual.square().where(direction == 0, -2 * std.square() * log_likelihood)
