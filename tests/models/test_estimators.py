"""The fused estimator, its loss and its optimiser, against exact answers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from firmflow import Blur, Downsample, Missing
from firmflow.flow import interpolant
from firmflow.flow.posterior import Estimate
from firmflow.measurement import Measurement
from firmflow.models import octaves
from firmflow.models.colour import from_opponent, to_opponent
from firmflow.models.fused import DETAIL_PRECISION, FusedEstimator, Refiner
from firmflow.models.holes import Holes
from firmflow.models.unet import (
    ResidualBlock,
    UpsampleBlock,
    apply_soft_rms_norm,
    pixel_shuffle,
    pixel_unshuffle,
)
from firmflow.numerics import filters, metrics
from firmflow.operators import kernels
from firmflow.operators.convolution import StridedConvolution
from firmflow.operators.imaging import ConvolutionOperator
from firmflow.operators.spectrum import Spectrum
from firmflow.training import losses
from firmflow.training.muon import orthogonalise
from tests.scenes import sample_normal


class RecordingRefiner(Refiner):
    """Starts from zero, returns no correction, and records the result of each solve."""

    def get_initial_estimate(self, measurement):
        return torch.zeros(len(measurement.y), *measurement.operator.shape)

    def create_state(self, measurement, x_t, t):
        self.solves = []

    def forward(self, x, z, state, embedding, progress):
        self.solves.append(x)
        return torch.zeros_like(x), state

    def predict_std(self, state):
        return None


@pytest.mark.parametrize("t", [0.0, 0.5, 0.9])
def test_first_solve_is_posterior_mean_under_white_prior(t):
    y, x_t, sigma = sample_normal(1, 1, 5, 6), sample_normal(1, 1, 5, 6, seed=1), 0.3
    operator = Blur([[1, 2], [3, 5]], "periodic").for_data(y)
    estimator = FusedEstimator(RecordingRefiner(), 3, 3)
    estimator.given(Measurement(y, operator, torch.tensor([sigma])))(x_t, torch.tensor([t]))
    a = operator.forward(torch.eye(30).view(30, 1, 5, 6)).flatten(1).T
    precision = a.T @ a / sigma**2 + (30 + (t / (1 - t)) ** 2) * torch.eye(30)
    exact = torch.linalg.solve(precision, a.T @ y.flatten() / sigma**2 + t / (1 - t) ** 2 * x_t.flatten())
    assert len(estimator.refiner.solves) == 3
    torch.testing.assert_close(estimator.refiner.solves[0].flatten(), exact, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("operator", "iteration_count"),
    [
        (Blur(np.eye(9)), 2),
        (Downsample(3), 2),
        (Downsample(3, kernels.make_gaussian_kernel(1.6)), 2),
        (Downsample(3, kernels.make_gaussian_kernel(0.7)), 5),
        (Downsample(3, np.eye(9)), 5),
    ],
)
def test_aliased_iterations_apply_only_to_aliasing_downsampling(operator, iteration_count):
    y = sample_normal(1, 1, 12, 12)
    bound = operator.for_data(y)
    for estimator, expected in [
        (FusedEstimator(RecordingRefiner(), 2, 3, 5), iteration_count),
        (FusedEstimator(RecordingRefiner(), 2, 3), 2),
    ]:
        estimator.given(Measurement(y, bound, torch.ones(1)))(torch.zeros(1, *bound.shape), torch.zeros(1))
        assert len(estimator.refiner.solves) == expected


@pytest.mark.parametrize("factor", [2, 3, 5])
def test_aliased_fraction_is_power_outside_retained_band(factor):
    kernel = sample_normal(1, 5, 8, seed=factor).abs()
    power = torch.fft.fft2(kernel[0], (201 * factor,) * 2).abs().square()
    kept = power.roll((100, 100), (0, 1))[:201, :201].sum() / power.sum()
    assert StridedConvolution(kernel, factor=factor).aliased_fraction == pytest.approx(
        1 - kept.item(), abs=1e-4
    )


@torch.no_grad()
def test_estimator_ignores_x_t_at_t_0_and_returns_it_near_t_1(tiny_model):
    y, x_t = sample_normal(2, 3, 12, 12), sample_normal(2, 3, 12, 12, seed=1)
    posterior = tiny_model.estimator.given(
        Measurement(y, ConvolutionOperator().for_data(y), torch.full((2,), 0.3))
    )
    at_zero = posterior(x_t * 0, torch.zeros(2)).mean
    mixed = posterior(x_t, torch.tensor([0, 0.9999])).mean
    torch.testing.assert_close(mixed[0], at_zero[0], atol=1e-5, rtol=0)
    torch.testing.assert_close(mixed[1], x_t[1] / 0.9999, atol=1e-3, rtol=0)


def test_hole_offset_is_estimated_from_x_t_and_zero_elsewhere():
    density, z = (
        F.pad(torch.zeros(1, 1, 48, 48), (24,) * 4, value=1),
        filters.smooth_wide(8 * sample_normal(1, 1, 96, 96)),
    )
    x_1, t = z + 0.5 * (1 - density), torch.tensor([0.3])
    change = Holes.from_sampling_density(z, density).estimate_low_frequency_offset(
        interpolant.interpolate(sample_normal(1, 1, 96, 96, seed=1), x_1, t), t
    )
    assert change[..., 34:62, 34:62].mean() == pytest.approx(0.5, abs=0.15)
    assert not (change * density).any()


def test_ringing_variance_matches_dense_solve():
    operator = Blur(np.arange(1.0, 16).reshape(3, 5)).for_data(torch.zeros(1, 1, 9, 8, dtype=torch.float64))
    variance, rho = sample_normal(1, 1, *operator.shape[1:]).square().double(), torch.tensor([0.01])
    # The same blur, periodic on the whole grid, with each datum at the pixel that it is centred on.
    periodic = Blur(np.arange(1.0, 16).reshape(3, 5), "periodic").for_data(variance)
    impulses = torch.eye(variance.numel()).view(-1, *periodic.shape).double()
    responses = periodic.solve(0 * impulses, impulses, rho.expand(len(impulses)))
    outside = variance.clone()
    outside[(..., *operator.output_region)] = 0
    exact = (outside.view(-1, 1, 1, 1) * responses.square()).sum(0, keepdim=True)
    torch.testing.assert_close(operator.compute_ringing_variance(variance, rho), exact)
    assert periodic.compute_ringing_variance(variance, rho) is None


@pytest.mark.parametrize("t", [0.0, 0.99])
def test_octave_scale_equals_noise_std_of_that_octave(t):
    sigma, t = torch.tensor([0.01]), torch.tensor([t])
    y = sigma * sample_normal(1, 1, 512, 512)
    # The best estimate from y and x_t has their precisions' sum.
    noise = sample_normal(1, 1, 512, 512) * (interpolant.compute_precision(t) + sigma**-2).rsqrt()
    for i, scale in enumerate(
        octaves.compute_scales(Measurement(y, ConvolutionOperator().for_data(y), sigma), t, 4)
    ):
        assert scale.posterior_std.item() == pytest.approx(
            filters.downsample(noise, 2**i).std().item(), rel=0.03
        )


def test_truncated_spectrum_keeps_largest_eigenvalues():
    spectrum, rho = Spectrum(torch.tensor([[1.0, 9, 3]]), torch.tensor([[0.2, 0.1, 0.2]])), torch.ones(1, 1)
    fractions = [
        spectrum.truncate(fraction).get_prior_fraction(rho).item() for fraction in (0.05, 0.2, 0.625)
    ]
    assert fractions == pytest.approx([1 / 10, (1 / 10 + 1 / 4) / 2, (0.01 + 0.05 + 0.1 + 0.125) / 0.625])


def test_octave_scale_in_hole_equals_prior_std():
    y, sigma, t = torch.zeros(1, 1, 128, 128), torch.tensor([0.002]), torch.zeros(1)
    operator = Missing(np.pad(np.ones((64, 64)), 32)).for_data(y)
    for scale in octaves.compute_scales(Measurement(y, operator, sigma), t, 4):
        middle = scale.posterior_std.shape[-1] // 2
        assert scale.posterior_std[0, 0, middle, middle] == pytest.approx(DETAIL_PRECISION**-0.5)
        assert scale.posterior_std[0, 0, 0, 0] <= sigma


@pytest.mark.parametrize("size", [(6, 8), (5, 7)])
def test_upsample_block_equals_transposed_convolution(size):
    up, h, skip = UpsampleBlock(5, 3), sample_normal(2, 5, 3, 4), sample_normal(2, 3, *size)
    up.bias.data = sample_normal(3)
    exact = F.conv_transpose2d(h, up.weight, up.bias, stride=2)[..., : size[0], : size[1]]
    torch.testing.assert_close(up(h, skip), skip + exact)


def test_linearise_returns_truncated_normal_mean():
    y = torch.tensor([-1.0, 0.2, 1.0, 1.0]).view(1, 1, 1, 4)
    measurement = Measurement(
        y, ConvolutionOperator().for_data(y), torch.tensor([0.5]), torch.tensor([[-1.0, 1.0]])
    )
    x = torch.tensor([-1.0, 0.0, 0.7, 9.0]).view_as(y)
    samples = 0.7 + 0.5 * sample_normal(10**6)
    expected = torch.tensor([-1 - 0.5 * (2 / torch.pi) ** 0.5, 0.2, samples[samples > 1].mean(), 9])
    torch.testing.assert_close(measurement.linearise(x).flatten(), expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(measurement.compute_residual(x).flatten(), torch.tensor([0, 0.4, 0.6, 0]))


def test_loss_is_stationary_at_mean_and_error_quantile():
    x_1 = sample_normal(4000, 1, 1, 1).exp()
    measurement, t = (
        Measurement(x_1, ConvolutionOperator().for_data(x_1), torch.ones(4000)),
        torch.zeros(4000),
    )
    width = (x_1 - x_1.mean()).abs().quantile(losses.UNDERCOVERAGE_WEIGHT / (1 + losses.UNDERCOVERAGE_WEIGHT))
    for shift, std_factor, is_stationary in [(0, 1, True), (0.2, 1.3, False)]:
        mean, std = (x_1.mean() + shift).requires_grad_(), (std_factor * width / 1.6449).requires_grad_()
        losses.compute_normalised_loss(
            Estimate(mean.expand_as(x_1), std.expand_as(x_1)), x_1, t, measurement
        ).mean().backward()
        assert [abs(value.grad.item()) < 2e-4 for value in (mean, std)] == [is_stationary, is_stationary]


@pytest.mark.parametrize(("misses", "factor"), [(2, 1), (13, 4), (100, 10)])
def test_edge_undercoverage_weight_grows_with_miss_rate(misses, factor):
    x_1 = sample_normal(1, 1, 20, 50)
    measurement, std = (
        Measurement(x_1, ConvolutionOperator().for_data(x_1), torch.ones(1)),
        torch.full_like(x_1, 0.1),
    )
    edges = metrics.compute_edge_mask(x_1)[:, None]
    missed = ~edges | (edges.flatten().cumsum(0).view_as(edges) <= misses)
    losses.compute_normalised_loss(
        Estimate(x_1 + missed, std.requires_grad_()), x_1, torch.zeros(1), measurement
    ).backward()
    assert edges.sum() == 100 and std.grad[missed].max() < 0
    assert std.grad[edges & missed].mean() / std.grad[~edges].mean() == pytest.approx(factor)


def test_measurement_loss_weight_grows_with_missing_fraction():
    x_1, missing_mask = sample_normal(1, 1, 4, 4), np.arange(16).reshape(4, 4) >= 4
    measurement = Measurement(x_1, Missing(missing_mask).for_data(x_1), torch.tensor([0.1]))

    def compute_loss(pixel):
        mean = x_1 + 0.1 * (torch.arange(16) == pixel).view(4, 4)
        return losses.compute_normalised_loss(
            Estimate(mean, torch.ones_like(x_1)), x_1, torch.zeros(1), measurement
        ).item()

    assert compute_loss(0) - compute_loss(15) == pytest.approx(0.3 * 0.75**2 / 4, rel=1e-3)


def test_soft_rms_norm_value_and_gradient():
    h = (3 * sample_normal(2, 5, 3, 4)).double().requires_grad_()
    torch.testing.assert_close(apply_soft_rms_norm(h), h / (1 + h.square().mean(1, keepdim=True) / 4).sqrt())
    assert torch.autograd.gradcheck(apply_soft_rms_norm, h)


def test_interpolant_colour_basis_and_pixel_shuffle_round_trips():
    x_0, x_1, t = sample_normal(2, 3, 4, 5), sample_normal(2, 3, 4, 5, seed=1), torch.tensor([0.2, 0.7])
    torch.testing.assert_close(
        interpolant.compute_velocity(x_1, interpolant.interpolate(x_0, x_1, t), t), x_1 - x_0
    )
    torch.testing.assert_close(from_opponent(to_opponent(x_1)), x_1)
    torch.testing.assert_close(to_opponent(torch.ones(1, 3, 1, 1)).flatten(), torch.tensor([3**0.5, 0, 0]))
    assert torch.equal(pixel_shuffle(pixel_unshuffle(x_1, 4), x_1), x_1)
    assert torch.equal(pixel_unshuffle(x_1[..., :4]), F.pixel_unshuffle(x_1[..., :4], 2))


def test_residual_block_with_folded_modulation_matches():
    block, h, embedding = ResidualBlock(6, 4), sample_normal(1, 6, 7, 7), sample_normal(1, 4)
    block.modulation.weight.data = sample_normal(12, 4)
    expected = block(h, embedding)
    with torch.no_grad():
        torch.testing.assert_close(block(h, embedding), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(12, 50), (50, 12)])
def test_orthogonalise_keeps_singular_vectors_and_equalises_values(shape):
    u, _, vh = torch.linalg.svd(sample_normal(*shape), full_matrices=False)
    diagonal = u.T @ orthogonalise(u * torch.logspace(0, -2, 12) @ vh) @ vh.T
    torch.testing.assert_close(diagonal, diagonal.diag().diag(), atol=2e-3, rtol=0)
    assert diagonal.diag().min() > 0.65 and diagonal.diag().max() < 1.25
