"""The oracles against the stacked measurement, written out with dense covariances."""

import math
from dataclasses import replace

import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from firmflow import Blur, Downsample, Fourier, InputError, Linear, Matrix, Missing
from firmflow.measurement import Measurement
from firmflow.oracles import Mixture

SHAPE = (1, 4, 4)
N = 16


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def make_covariances(rank):
    factors = 0.2 * sample_normal(3, N, rank, seed=1)
    return factors @ factors.mT


MEANS = 0.2 * sample_normal(3, *SHAPE, seed=2)
WEIGHTS = [1, 2, 3]
PRIORS = {
    "gaussian": Mixture.gaussian(MEANS[0], make_covariances(20)[0]),
    "mixture": Mixture(MEANS, make_covariances(20), WEIGHTS),
    "singular": Mixture(MEANS, make_covariances(2), WEIGHTS),
    "points": Mixture(MEANS, 0, WEIGHTS),
}
OPERATORS = {
    "wide": Matrix(sample_normal(3, N), SHAPE),
    "tall": Matrix(sample_normal(20, N) / 4, SHAPE),
    "blur": Blur([[1, 2], [3, 4]], "periodic"),
    "downsampling": Downsample(2, [[1, 2], [3, 4]], "periodic"),
    "per-image mask": Missing(sample_normal(3, *SHAPE) > 0),
    "fourier": Fourier(sample_normal(4, 4) > 0, real=True),
    "function": Linear(lambda x: x.cumsum(-1), SHAPE),
}


def make_measurement(name, dtype=torch.float64):
    x = PRIORS["mixture"].draw(3, torch.Generator().manual_seed(3)).to(dtype)
    operator = OPERATORS[name].for_image(x)
    # Noise is also added to missing entries, which the oracle must ignore.
    y = operator.forward(x) + 0.5 * sample_normal(3, *operator.data_shape, seed=4).to(dtype)
    return Measurement(y, operator, x.new_tensor([0.4, 0.6, 0.9]))


def compute_stacked_posterior(prior, measurement, image_index, x_t, t):
    """Return the mean and covariance of x₁, and log p(x_t | y), from [x_t; y] = [tI; A]·x₁ + noise."""
    operator, identity = measurement.operator, torch.eye(N, dtype=torch.float64)
    a = torch.stack(
        [operator.forward(e.view(SHAPE).expand(3, *SHAPE))[image_index].flatten() for e in identity], 1
    )
    y = operator.apply_mask(measurement.y)[image_index].flatten()
    h, data = torch.cat([t * identity, a]), torch.cat([x_t.flatten(), y])
    noise = torch.cat([((1 - t) ** 2).expand(N), (measurement.sigma[image_index] ** 2).expand(len(y))]).diag()
    data_mean, data_covariance = prior.means @ h.T, h @ prior.covariances @ h.T + noise
    gain = prior.covariances @ h.T @ data_covariance.inverse()
    means = prior.means + (gain @ (data - data_mean)[..., None])[..., 0]
    moments = prior.covariances - gain @ h @ prior.covariances + means[:, :, None] * means[:, None]
    joint = prior.weights.log() + MultivariateNormal(data_mean, data_covariance).log_prob(data)
    log_evidence = prior.weights.log() + MultivariateNormal(
        data_mean[:, N:], data_covariance[:, N:, N:]
    ).log_prob(y)
    mean = joint.softmax(0) @ means
    covariance = torch.tensordot(joint.softmax(0), moments, 1) - mean.outer(mean)
    return mean, covariance, joint.logsumexp(0) - log_evidence.logsumexp(0)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("prior", PRIORS)
def test_posterior_matches_stacked_measurement(prior, operator):
    measurement, x_t = make_measurement(operator), 0.5 * sample_normal(3, *SHAPE, seed=5)
    t = x_t.new_tensor([0, 0.4, 0.8])
    posterior = PRIORS[prior].given(measurement)
    (mean, std), log_density = posterior(x_t, t), posterior.log_density(x_t, t)
    for i in range(3):
        expected = compute_stacked_posterior(PRIORS[prior], measurement, i, x_t[i], t[i])
        actual = mean[i].flatten(), std[i].flatten() ** 2, log_density[i]
        assert_close(actual, (expected[0], expected[1].diag(), expected[2]), rtol=1e-9, atol=1e-11)


def assert_moments(samples, mean, covariance):
    """Assert that the sample mean and covariance are within five standard errors of the expected values."""
    centred = samples.flatten(1) - mean
    for values, expected in (centred, 0), (centred[:, :, None] * centred[:, None], covariance):
        assert ((values.mean(0) - expected).abs() <= 5 * values.std(0) / math.sqrt(len(samples))).all()


@pytest.mark.parametrize("prior", PRIORS)
def test_posterior_samples_have_exact_moments(prior):
    # σ is large enough that every component is sampled often.
    measurement = replace(make_measurement("wide"), sigma=MEANS.new_tensor([2, 3, 4]))
    samples = PRIORS[prior].given(measurement).draw(8000, torch.Generator().manual_seed(0))
    assert samples.shape == (8000, 3, *SHAPE)
    for i in range(3):
        mean, covariance, _ = compute_stacked_posterior(
            PRIORS[prior], measurement, i, samples[0, 0], samples.new_zeros(())
        )
        assert_moments(samples[:, i], mean, covariance)


def test_prior_samples_have_exact_moments():
    weights, means = torch.tensor(WEIGHTS).double() / 6, MEANS.flatten(1)
    covariance = torch.tensordot(weights, make_covariances(2), 1) + means.T.cov(
        correction=0, aweights=weights
    )
    assert_moments(
        PRIORS["singular"].draw(8000, torch.Generator().manual_seed(0)), weights @ means, covariance
    )


def test_samples_depend_only_on_generator():
    posterior, state = PRIORS["mixture"].given(make_measurement("blur")), torch.get_rng_state()
    first, repeated, other = (posterior.draw(4, torch.Generator().manual_seed(seed)) for seed in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_posterior_preserves_float32():
    single, double = (
        PRIORS["mixture"].given(make_measurement("blur", d)) for d in (torch.float32, torch.float64)
    )
    x_t, t = sample_normal(3, *SHAPE), torch.tensor([0, 0.5, 0.999])
    assert_close(single(x_t.float(), t), [part.float() for part in double(x_t, t)], rtol=1e-5, atol=1e-5)
    assert single.draw(1, torch.Generator()).dtype == torch.float32


def test_small_sigma_preserves_prior_in_null_space():
    x = torch.zeros(1, 1, 1, 2, dtype=torch.float64)
    measurement = Measurement(x.new_ones(1, 1), Matrix([[1, 1]], (1, 2)).for_image(x), x.new_tensor([1e-9]))
    mean, std = Mixture.gaussian(x[0], 2).given(measurement)(x, x.new_zeros(1))
    assert_close((mean, std), (x + 0.5, x + 1), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], 1), "means must be"),
        (([[0, math.nan]], 1), "finite"),
        (([[0, 1]], [1, 1, 1]), "must be a number"),
        (([[0, 1]], -1), "negative eigenvalue"),
        (([[0, 1]], [[1, 0.5], [0, 1]]), "symmetric"),
        (([[0], [1]], 1, [1]), "weights"),
        (([[0], [1]], 1, [2, -1]), "weights"),
    ],
)
def test_mixture_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        Mixture(*arguments)


def test_given_rejects_unsupported_measurement():
    measurement = make_measurement("blur")
    with pytest.raises(InputError, match="A acts on"):
        Mixture([[0, 1]], 1).given(measurement)
    for change in {"sigma": torch.zeros(3)}, {"clip_limits": torch.tensor([[0.0, 1.0]] * 3)}:
        with pytest.raises(InputError, match="Gaussian noise"):
            PRIORS["points"].given(replace(measurement, **change))
