"""The post-filter, on images that it must preserve and on noise that it must remove."""

import math

import pytest
import torch

from firmflow.models.corrections.post_filter import EdgeAwarePostFilter, compute_filter_residuals
from tests.scenes import sample_normal

STD = torch.full((1, 1, 1, 1), 0.05)
INTERIOR = ..., slice(12, -12), slice(12, -12)


def make_stripes(degrees):
    rows, columns = torch.meshgrid(torch.arange(48.0), torch.arange(64.0), indexing="ij")
    angle = math.radians(degrees)
    return ((rows * math.cos(angle) + columns * math.sin(angle)) / 2).sin()[None, None]


def make_filter_with_random_gates(width):
    post_filter = EdgeAwarePostFilter(width)
    post_filter.gates.weight.data = sample_normal(*post_filter.gates.weight.shape) / 10
    return post_filter


@pytest.mark.parametrize("degrees", [0, 20, 45, 90, 125])
def test_directional_filters_follow_stripes_at_any_angle(degrees):
    _, *along, across, _, _, _ = (
        part[INTERIOR].std() for part in compute_filter_residuals(make_stripes(degrees), STD)
    )
    assert max(along) < 0.02
    assert across == pytest.approx((1 - math.cos(1.2 / 2)) / 2**0.5, rel=0.15)


def test_guided_filter_residual_is_chroma_uncorrelated_with_luminance():
    image, chroma_noise = (
        make_stripes(20) * torch.tensor([1, 0.5, -0.3]).view(3, 1, 1),
        0.05 * sample_normal(1, 2, 48, 64),
    )
    assert list(compute_filter_residuals(image, STD))[5].abs().max() < 0.005
    image[:, 1:] += chroma_noise
    assert (
        list(compute_filter_residuals(image, STD))[5][:, 1:] - chroma_noise
    ).std() < 0.45 * chroma_noise.std()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 9), (3, 13, 6)])
def test_initial_filter_is_identity_and_constant_images_are_preserved(shape):
    z, h = sample_normal(2, *shape), sample_normal(2, 4, 8, 8)
    assert torch.equal(EdgeAwarePostFilter(4)(z, h, STD), z)
    flat = z[..., :1, :1].expand_as(z)
    torch.testing.assert_close(make_filter_with_random_gates(4)(flat, h, STD), flat, atol=1e-4, rtol=0)


def test_residuals_do_not_amplify_rounding_at_minimum_noise():
    flat = torch.tensor([0.9, -0.7, 0.3]).view(3, 1, 1) + 1e-7 * sample_normal(1, 3, 20, 20)
    assert max(part.abs().max() for part in compute_filter_residuals(flat, STD / 5000)) < 1e-6


@pytest.mark.parametrize("gate", range(16))
def test_each_gate_subtracts_its_residual_from_luminance_or_chroma(gate):
    # Detail this far below s leaves the gates unbounded.
    z, post_filter = sample_normal(1, 3, 13, 18) / 1e4, EdgeAwarePostFilter(4)
    post_filter.gates.bias.data[gate] = 0.1
    channel_mask = torch.tensor([0.0, 1, 1] if gate % 2 else [1.0, 0, 0]).view(3, 1, 1)
    expected = 0.6 * channel_mask * list(compute_filter_residuals(z, STD))[gate // 2]
    assert expected.std() > 1e-6
    torch.testing.assert_close(
        z - post_filter(z, sample_normal(1, 4, 8, 10), STD), expected, atol=1e-7, rtol=0
    )


def test_gates_depend_on_local_features_and_std():
    z, h, post_filter = (
        sample_normal(1, 3, 61, 61) / 10,
        sample_normal(1, 4, 32, 32),
        make_filter_with_random_gates(4),
    )
    std, other_h = STD.repeat(1, 1, 61, 61), h.clone()
    other_std, baseline = std.clone(), post_filter(z, h, std)
    other_h[..., 10, 20] += 1
    other_std[..., 20:22, 40:42] *= 2
    changed = (post_filter(z, other_h, std) != baseline).any(1)[0].nonzero()
    assert (changed.amin(0).tolist(), changed.amax(0).tolist()) == ([19, 39], [22, 42])
    difference = (post_filter(z, h, other_std) - baseline).abs()
    assert difference[..., 20:22, 40:42].mean() > 1e-3 and not difference[..., 40:, :].any()


def test_change_scales_with_std_and_vanishes_at_high_contrast():
    z, h, post_filter = (
        sample_normal(1, 3, 32, 32) / 10,
        sample_normal(1, 4, 16, 16),
        make_filter_with_random_gates(4),
    )
    change = post_filter(z, h, STD) - z
    torch.testing.assert_close(post_filter(z / 8, h, STD / 8) - z / 8, change / 8)
    assert 0.01 < change.std() < 0.5 and (post_filter(100 * z, h, STD) - 100 * z).std() < 0.03 * change.std()
