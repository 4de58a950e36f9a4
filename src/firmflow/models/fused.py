"""The default estimator. Both quadratic terms of Proposition 1, x_t's and y's, enter each solve:

    p = λ + μₖ,    x = solve((t·x_t/(1−t)² + μₖ·z)/p, y, σ²·p),    z = x + gₖ·R_θ(x, z, conditions)

A final data-consistency solve has its own μ. At t = 0 the estimator ignores x_t and returns E[x | y].
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firmflow.flow import interpolant
from firmflow.flow.posterior import Estimate, Posterior
from firmflow.measurement import Measurement
from firmflow.models.colour import from_opponent, to_opponent
from firmflow.models.holes import Holes
from firmflow.models.unet import make_mlp, zero_parameters
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators.base import Solver

EMBEDDING_WIDTH = 96
DETAIL_PRECISION = 60.0
"""The precision of a photograph's fine detail in [−1, 1]. It sets the scale of an iteration's correction."""

_INITIAL_PRECISION = 30.0
# Scales log μ and log g, which lowers the learning rate of `step_parameter_head`. Without it,
# training disables the later iterations before the U-Net learns to use them.
_STEP_PARAMETER_SCALE = 0.3
_CONDITION_COUNT = 14
_RESPONSE_BIN_COUNT = 16 * 16
_TRAINED_NOISE_RANGE = 0.0015, 1.5
_MAX_TRAINED_LAMBDA = 1e8


class Refiner(nn.Module, ABC):
    """R_θ, with its initial estimate and its recurrent state. It receives images in the opponent basis."""

    def get_initial_estimate(self, measurement: Measurement) -> Tensor:
        """Return the first z, in the image's own basis."""
        return measurement.initial_estimate

    @abstractmethod
    def create_state(self, measurement: Measurement, x_t: Tensor, t: Tensor) -> Any:
        """Return the state that the iterations of one estimate pass along."""

    @abstractmethod
    def forward(
        self, x: Tensor, z: Tensor, state: Any, embedding: Tensor, progress: float
    ) -> tuple[Tensor, Any]:
        """Return a correction to x, which is the solve's result from z, and the next state.

        `progress` is 0 at the first iteration and 1 at the last.
        """

    def postprocess(self, z: Tensor, state: Any) -> Tensor:
        """Return the last iteration's z as the final solve receives it."""
        return z

    @abstractmethod
    def predict_std(self, state: Any) -> Tensor | None:
        """Return each value's standard deviation after the last iteration, in the image's own basis."""


class FusedSolver:
    """The solve for one measurement, in the opponent basis. If `by_channel`, each channel has its own μ."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement
        self.by_channel = measurement.operator.channelwise and measurement.operator.shape[0] == 3
        self._fixed_solver = self._make_solver(measurement.y) if measurement.is_linear else None

    def __call__(self, z: Tensor, mu: Tensor, lam: Tensor, x_t_term: Tensor | None) -> Tensor:
        """`x_t_term` is t·x_t/(1−t)², or None at t = 0."""
        p, prior_mean = lam[:, None] + mu, z
        if x_t_term is not None:
            prior_mean = torch.addcmul(x_t_term, expand_for_broadcast(mu, z), z) / expand_for_broadcast(p, z)
        solver = self._fixed_solver or self._make_solver(
            self.measurement.linearise(from_opponent(z.detach()))
        )
        return solver(prior_mean, self.measurement.sigma.square()[:, None] * p)

    def _make_solver(self, y: Tensor) -> Solver:
        if self.by_channel:
            return self.measurement.operator.make_solver(to_opponent(y), use_inner_tolerance=True)
        solver = self.measurement.operator.make_solver(y, use_inner_tolerance=True)
        return lambda z, rho: to_opponent(solver(from_opponent(z), rho[:, 0]))


class FusedEstimator(nn.Module):
    """Unrolled iterations of a solve and a learnt correction.

    Arguments:
        iterations: K, where each measured value depends on a small patch of the image.
        nonlocal_iterations: K for every other operator, whose solve spreads each error over the whole image.
        aliased_iterations: K for a local operator that aliases, whose solve copies errors to other frequencies.
    """

    def __init__(
        self,
        refiner: Refiner,
        iterations: int,
        nonlocal_iterations: int,
        aliased_iterations: int | None = None,
    ) -> None:
        super().__init__()
        self.refiner = refiner
        self.iterations = iterations
        self.nonlocal_iterations = nonlocal_iterations
        self.aliased_iterations = aliased_iterations or iterations
        self.embed = make_mlp(_CONDITION_COUNT, EMBEDDING_WIDTH)
        # log μ for luminance, for chroma and for all channels at once; then log g for the same three.
        self.step_parameter_head = zero_parameters(nn.Linear(EMBEDDING_WIDTH, 6))
        self.embed_estimated = zero_parameters(nn.Linear(1, EMBEDDING_WIDTH, bias=False))
        self.embed_response = zero_parameters(nn.Linear(_RESPONSE_BIN_COUNT, EMBEDDING_WIDTH, bias=False))

    def given(self, measurement: Measurement, *, always_std: bool = False) -> Posterior:
        """The posterior has a `std` only at t = 0, where a sampler needs it, unless `always_std` is set."""
        operator = measurement.operator
        initial_z = to_opponent(self.refiner.get_initial_estimate(measurement))
        holes = Holes.from_sampling_density(initial_z, operator.sampling_density)
        local_count = self.aliased_iterations if operator.is_aliased else self.iterations
        count = local_count if operator.is_local else self.nonlocal_iterations
        solve = FusedSolver(measurement)
        columns, log_mu_offset = ([0, 1, 1], [0.0, 1.5, 1.5]) if solve.by_channel else ([2], [0.0])

        def estimate(x_t: Tensor, t: Tensor) -> Estimate:
            lam, x_t = interpolant.compute_precision(t), to_opponent(x_t)
            x_t_term = x_t * expand_for_broadcast(t / (1 - t).square(), x_t) if t.any() else None
            embeddings = self._embed_conditions(measurement, t, count)
            step_parameters = _STEP_PARAMETER_SCALE * self.step_parameter_head(embeddings)
            log_mu, log_gain = (part[..., columns] for part in step_parameters.chunk(2, -1))
            nominal_mu = _compute_nominal_mu(measurement, lam, count)[..., None]
            mu = nominal_mu * (2 * log_mu + t.new_tensor(log_mu_offset)).exp()
            z, state = initial_z, self.refiner.create_state(measurement, x_t, t)
            if x_t_term is not None and holes is not None:
                z = z + holes.estimate_low_frequency_offset(x_t, t)
            for k in range(count):
                x = solve(z, mu[k], lam, x_t_term)
                correction, state = self.refiner(x, z, state, embeddings[k], k / max(1, count - 1))
                z = torch.addcmul(x, expand_for_broadcast(log_gain[k].exp(), x), correction)
            z = self.refiner.postprocess(z, state)
            std = self.refiner.predict_std(state) if x_t_term is None or always_std else None
            return Estimate(from_opponent(solve(z, mu[count], lam, x_t_term)), std)

        return estimate

    def _embed_conditions(self, measurement: Measurement, t: Tensor, iteration_count: int) -> Tensor:
        """Return the embedding for each iteration and for the final solve, (K + 1, B, width)."""
        lam = interpolant.compute_precision(t).clamp_max(_MAX_TRAINED_LAMBDA)
        h = self.embed[0](_compute_conditions(measurement, t, lam, iteration_count))
        if measurement.is_noise_estimated:
            h = h + self.embed_estimated(t.new_full((1,), 2))
        if (response := measurement.operator.power_response) is not None:
            rho = expand_for_broadcast(measurement.sigma.square() * (lam + DETAIL_PRECISION), response)
            h = h + self.embed_response(filters.downsample(rho / (rho + response), 4).flatten(1) / 8)
        return F.silu(self.embed[2](F.silu(h)))


def _compute_nominal_mu(measurement: Measurement, lam: Tensor, iteration_count: int) -> Tensor:
    """Return μ before the learnt factor, (K + 1, B). It grows with each iteration and with the data's precision."""
    posterior_precision = 1 / measurement.compute_posterior_variance(lam + DETAIL_PRECISION)
    data_precision = (posterior_precision - lam).clamp_min(DETAIL_PRECISION)
    later_mus = [
        0.3 * 27 ** (k / (iteration_count - 1)) * data_precision + 0.3 * lam
        for k in range(1, iteration_count)
    ]
    return torch.stack([torch.full_like(lam, _INITIAL_PRECISION), *later_mus, 73 * data_precision + 3 * lam])


def _compute_conditions(measurement: Measurement, t: Tensor, lam: Tensor, iteration_count: int) -> Tensor:
    """Return the scalar conditions, (K + 1, B, n), clamped to the trained range."""
    spectrum = measurement.operator.spectrum
    noise = (measurement.sigma / spectrum.gain).clamp(*_TRAINED_NOISE_RANGE)
    prior_precision = lam + DETAIL_PRECISION
    precisions = torch.cat([torch.logspace(0, 5, 6).to(t).expand(len(t), -1), prior_precision[:, None]], 1)
    fractions = spectrum.get_prior_fraction((noise * spectrum.gain).square()[:, None] * precisions)
    log_variance = (fractions[:, -1] / prior_precision).log()
    scalars = torch.stack([lam.log1p() / 4 - 1, 2 * t - 1, noise.log() / 1.5 + 2, log_variance / 3 + 2], 1)
    flags = math.log(iteration_count / 4), measurement.compressed, measurement.operator_error
    flag_columns = torch.stack([torch.as_tensor(flag).to(t).expand_as(t) for flag in flags], 1)
    shared = torch.cat([scalars, 4 * fractions[:, :-1] - 2, 2 * flag_columns], 1)
    progress = torch.cat([torch.linspace(-2, 2, iteration_count), torch.tensor([4.0])]).to(t)
    return torch.cat([shared.expand(len(progress), -1, -1), progress[:, None, None].expand(-1, len(t), 1)], 2)
