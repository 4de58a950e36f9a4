"""The properties of an estimator that `restore` depends on. No other module here reads the estimator's type."""

from typing import Literal, NamedTuple

from firmflow.models.config import ModelConfig


class EstimatorCapabilities(NamedTuple):
    """How to call an estimator.

    Attributes:
        has_deterministic_mean: Whether it ignores x₀ at t = 0, so that its mean is every sample's first step.
        default_sampler: The time schedule that it works best with.
    """

    has_deterministic_mean: bool
    default_sampler: Literal["geometric", "equal"]


_CAPABILITIES_BY_ESTIMATOR = {
    "fused": EstimatorCapabilities(has_deterministic_mean=True, default_sampler="geometric"),
    "published": EstimatorCapabilities(has_deterministic_mean=False, default_sampler="equal"),
}


def get_capabilities(config: ModelConfig) -> EstimatorCapabilities:
    return _CAPABILITIES_BY_ESTIMATOR[config.estimator]
