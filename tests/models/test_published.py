"""The published estimator, loss and sampler against the paper's equations, in dense float64 algebra."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from firmflow import Blur, Downsample, Matrix, Missing
from firmflow.flow import interpolant
from firmflow.measurement import Measurement
from firmflow.models.published import PlainRefiner, PublishedEstimator
from firmflow.samplers import Schedule, integrate
from firmflow.training import losses

SHAPE = 1, 4, 4


def sample_normal_float64(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


X_1, X_0 = sample_normal_float64(3, *SHAPE, seed=1), sample_normal_float64(3, *SHAPE, seed=2)
# The last time is past 1 − τ_min.
T = X_1.new_tensor([0.001, 0.6, 0.995])
OPERATORS = {
    "matrix": Matrix(sample_normal_float64(5, 16), SHAPE),
    "blur": Blur([[1, 2], [3, 4]], "periodic"),
    "downsampling": Downsample(2, [[1, 2], [3, 4]], "periodic"),
    "mask": Missing(sample_normal_float64(4, 4) > 0),
}


class DenseRefiner(nn.Module):
    """An R_θ that depends on each of x, x_t and t in its own way."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.2 * sample_normal_float64(33, 16, seed=3))

    def forward(self, x, x_t, t):
        return (torch.cat([x.flatten(1), x_t.flatten(1), t[:, None]], 1) @ self.weight).tanh().view(x.shape)


def make_measurement(name, x=X_1):
    operator = OPERATORS[name].for_image(x)
    y = operator.forward(x) + 0.05 * sample_normal_float64(len(x), *operator.data_shape, seed=4).to(x)
    return Measurement(y, operator, x.new_full((len(x),), 0.05))


def compute_post_mean(refiner, measurement, x_t, t, iterations=5, rho=0.01, beta=0.5):
    identity = torch.eye(16, dtype=torch.float64)
    a = measurement.operator.forward(identity.view(16, *SHAPE)).flatten(1).T
    z = x_t
    for _ in range(iterations):
        right = a.T @ measurement.y.flatten(1).T + rho * z.flatten(1).T
        x = torch.linalg.solve(a.T @ a + rho * identity, right).T.reshape(z.shape)
        z = (1 - beta) * x + beta * refiner(x, x_t, t)
    return z


@pytest.mark.parametrize("settings", [{}, {"iterations": 2, "rho": 0.3, "beta": 0.2}], ids=["paper", "other"])
@pytest.mark.parametrize("name", OPERATORS)
def test_estimator_matches_dense_post_mean(name, settings):
    refiner, measurement = DenseRefiner(), make_measurement(name)
    actual = PublishedEstimator(refiner, **settings).given(measurement)(X_0, T).mean
    assert_close(actual, compute_post_mean(refiner, measurement, X_0, T, **settings), rtol=0, atol=1e-10)


def test_loss_and_gradient_match_paper():
    refiner, measurement = DenseRefiner(), make_measurement("blur")
    estimate = PublishedEstimator(refiner).given(measurement)(interpolant.interpolate(X_0, X_1, T), T)
    actual = losses.compute_published_loss(estimate, X_1, T)

    t = T.view(3, 1, 1, 1)
    x_t, tau = t * X_1 + (1 - t) * X_0, t.new_tensor([0.999, 0.4, 0.1]).view_as(t)
    v, target = (compute_post_mean(refiner, measurement, x_t, T) - x_t) / tau, (X_1 - x_t) / tau
    expected = ((1 + tau**3) / tau * (v - target) ** 2).mean((1, 2, 3))
    assert_close(actual, expected, rtol=1e-10, atol=0)
    assert_close(*(torch.autograd.grad(loss.sum(), refiner.weight) for loss in (actual, expected)))
    assert losses.PUBLISHED_TIME_RANGE == (0.001, 0.995)


# At 20 steps the last is past 1 − τ_min, where the sampler still divides by 1−t.
@pytest.mark.parametrize("steps", [1, 4, 20])
def test_sampler_matches_euler_steps(steps):
    refiner, measurement, x = DenseRefiner(), make_measurement("downsampling"), X_0
    for i in range(steps):
        t = i / steps
        x = x + (compute_post_mean(refiner, measurement, x, torch.full_like(T, t)) - x) / (1 - t) / steps
    actual = integrate(PublishedEstimator(refiner).given(measurement), X_0, Schedule.from_equal_steps(steps))
    assert_close(actual, x, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("steps", "iterations"), [(1, 1), (4, 5), (7, 3)])
def test_sample_costs_n_times_k_solves_and_network_calls(steps, iterations):
    refiner, measurement = mock.Mock(wraps=DenseRefiner()), make_measurement("blur")
    with mock.patch.object(measurement.operator, "solve", wraps=measurement.operator.solve) as solve:
        integrate(
            PublishedEstimator(refiner, iterations).given(measurement), X_0, Schedule.from_equal_steps(steps)
        )
    assert solve.call_count == refiner.call_count == steps * iterations


def test_pretraining_is_one_call_on_adjoint():
    refiner, measurement = DenseRefiner(), make_measurement("matrix")
    backprojection = (measurement.y @ sample_normal_float64(5, 16)).view_as(X_1)
    assert_close(
        PublishedEstimator(refiner).condition_for_pretraining(measurement)(X_0, T).mean,
        refiner(backprojection, X_0, T),
    )


def test_extra_channels_pass_through_as_grey_planes():
    refiner, x, t = PlainRefiner([8]), sample_normal_float64(2, 5, 6, 6).float(), torch.tensor([0.2, 0.7])
    assert_close(refiner(x, -x, t)[:, 3:4], refiner(x[:, 3:4], -x[:, 3:4], t))


def test_training_lowers_the_loss_on_unseen_images():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        estimator = PublishedEstimator(PlainRefiner([8]))
    optimiser = torch.optim.AdamW(estimator.parameters(), 5e-3)

    def compute_loss(seed):
        # Flat images, whose missing pixels follow from the rest.
        x_1 = 0.5 * sample_normal_float64(16, 1, 1, 1, seed=seed).float().expand(-1, *SHAPE)
        t = torch.linspace(*losses.PUBLISHED_TIME_RANGE, 16)
        x_t = interpolant.interpolate(sample_normal_float64(16, *SHAPE, seed=seed + 100).float(), x_1, t)
        return losses.compute_published_loss(
            estimator.given(make_measurement("mask", x_1))(x_t, t), x_1, t
        ).mean()

    before = compute_loss(99).item()
    for step in range(30):
        optimiser.zero_grad()
        compute_loss(step).backward()
        optimiser.step()
    assert compute_loss(99).item() < before / 2
