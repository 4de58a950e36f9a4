"""The training objective: sampling of the times t, and selection of the estimator's loss."""

import torch
from torch import Tensor

from firmflow import samplers
from firmflow.flow import interpolant
from firmflow.models.fused import FusedEstimator
from firmflow.models.published import PublishedEstimator
from firmflow.training import losses
from firmflow.training.sure import compute_sure_loss
from firmflow.training.tasks.batch import TrainingBatch, sample_normal
from firmflow.training.tasks.noisy import NoisyBatch

_FRACTION_AT_ZERO = 0.55
# Biases t towards 0. Early times determine a sample's variance, and late times only denoise a nearly clean image.
_TIME_SKEW_EXPONENT = 0.6


def compute_loss(
    estimator: FusedEstimator | PublishedEstimator, batch: TrainingBatch, pretraining: bool = False
) -> Tensor:
    """Return the mean loss of `batch`. `pretraining` selects the published estimator's first phase."""
    if isinstance(batch, NoisyBatch):
        return compute_sure_loss(estimator, batch)
    measurement, x_1 = batch.measurement, batch.x_1
    x_0 = sample_normal(batch.rngs, x_1)
    time_quantile, zero_time_variate = x_1.new_tensor([rng.random(2).tolist() for rng in batch.rngs]).unbind(
        1
    )
    if isinstance(estimator, PublishedEstimator):
        low, high = losses.PUBLISHED_TIME_RANGE
        t = low + (high - low) * time_quantile
        posterior = (estimator.condition_for_pretraining if pretraining else estimator.given)(measurement)
        return losses.compute_published_loss(
            posterior(interpolant.interpolate(x_0, x_1, t), t), x_1, t
        ).mean()
    r_min, time_quantile = samplers.compute_r_min(measurement) / 2, time_quantile**_TIME_SKEW_EXPONENT
    t = torch.where(
        zero_time_variate < _FRACTION_AT_ZERO, 0, 1 / (1 + r_min * (batch.r_max / r_min) ** time_quantile)
    )
    estimate = estimator.given(measurement, always_std=True)(interpolant.interpolate(x_0, x_1, t), t)
    return losses.compute_normalised_loss(estimate, x_1, t, measurement, batch.weight).mean()
