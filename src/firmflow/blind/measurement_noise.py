"""The noise level in data that need not be an image.

For any A, the residual of a solve from zero is F·y with F = ρ(AAᵀ + ρI)⁻¹, which passes the directions that
A measures least. With w white noise of unit variance,

    ‖Fy‖²/‖Fw‖² ≈ σ² + c·e,    e = ‖AᵀFw‖²/‖Fw‖²,

where c is the scene's power there. If the left side stops falling as ρ, and with it e, falls, it is σ².
"""

import math
import warnings

import torch
from torch import Tensor

from firmflow.blind.noise import estimate_image_noise
from firmflow.blind.sinogram_noise import estimate_effective_noise
from firmflow.errors import ConvergenceWarning, InputError
from firmflow.operators.base import LinearMap
from firmflow.operators.radon import RadonMap

# Fewer directions than this would leave σ uncertain by more than a fifth.
_MIN_DIRECTION_COUNT = 12


@torch.no_grad()
def estimate_measurement_noise(operator: LinearMap, y: Tensor) -> Tensor:
    """σ of each y in a batch (B, *data_shape), as (B,). Raises `InputError` if noise and signal are inseparable."""
    valid_mask = y.isfinite() if operator.valid_mask is None else y.isfinite() & (operator.valid_mask != 0)
    y = torch.where(valid_mask, y, 0)
    noise_stds = y.new_full((len(y),), math.nan)
    if operator.data_domain == "k-space":
        # A real image's k-space is symmetric, so a frequency measured with its mirror image shows the noise.
        if operator.has_hermitian_data:
            noise_stds = _estimate_from_residuals(operator, y, noise_stds)
        return torch.where(
            noise_stds.isnan(), y.new_tensor([_estimate_from_high_frequencies(k) for k in y]), noise_stds
        )
    if y.ndim == 4:
        pairs = list(zip(y, valid_mask, strict=True))
        image_stds = y.new_tensor([estimate_image_noise(image, ~mask.all(0)) for image, mask in pairs])
        if operator.data_domain == "image":
            return image_stds
        if operator.data_domain == "sinogram":
            # With few views a small sinogram has no smooth patch, but some rays may miss the image.
            is_background = (
                (operator.forward(y.new_ones(len(y), *operator.shape)) == 0) & valid_mask & (y != 0)
            )
            background_stds = y.new_tensor(
                [_estimate_robust_std(image[mask]) for image, mask in zip(y, is_background, strict=True)]
            )
            white_stds = torch.where(background_stds < 0.7 * image_stds, background_stds, image_stds)
            if not isinstance(operator, RadonMap):
                return white_stds
            slices = zip(
                torch.where(valid_mask, y, math.nan).cpu().double().numpy(), white_stds.tolist(), strict=True
            )
            return y.new_tensor([estimate_effective_noise(*item, operator.geometry) for item in slices])
        # Unless its high-frequency terms are well below its standard deviation, y is an image only in shape.
        data_stds = torch.stack([image[mask].cpu().double().std(correction=0) for image, mask in pairs]).to(y)
        noise_stds = torch.where(image_stds < 0.7 * data_stds, image_stds, noise_stds)
    if (
        noise_stds.isnan().any()
        and (noise_stds := _estimate_from_residuals(operator, y, noise_stds)).isnan().any()
    ):
        raise InputError(
            "The noise cannot be estimated, because with this operator every direction of the data "
            "contains signal. Specify `noise`."
        )
    return noise_stds


def _estimate_robust_std(values: Tensor) -> float:
    """σ of Gaussian values among a few outliers; infinite if they are too few."""
    if len(values) < 2 * _MIN_DIRECTION_COUNT:
        return math.inf
    values = values.cpu().double()
    distances = (values - values.median()).abs()
    return float(distances[distances <= 6 * distances.median()].square().mean().sqrt())


def _estimate_from_high_frequencies(k: Tensor) -> float:
    """σ from the highest frequencies of k-space, (coils, H, W, 2). Zeros are padding, or not measured."""
    rows, columns = (torch.arange(side) / side - side // 2 / side for side in k.shape[1:3])
    power = k.cpu().double().square().sum(-1)
    radii, power = torch.hypot(rows[:, None], columns).expand_as(power)[power > 0], power[power > 0]
    if not len(power):
        return 0.0
    count = max(len(power) // 25, min(400, (len(power) + 3) // 4))
    # The power of complex noise is exponential. Its median is robust to spikes.
    return math.sqrt(power[radii.topk(count).indices].median() / (2 * math.log(2)))


def _estimate_from_residuals(operator: LinearMap, y: Tensor, noise_stds: Tensor) -> Tensor:
    """`noise_stds` with its NaNs replaced by the module's equation, where that converges."""
    white_noise = torch.randn(y.shape[1:], generator=torch.Generator().manual_seed(0)).to(y)
    # An exact zero is an entry that the operator masks, and holds no noise.
    white_noise = white_noise * (y != 0)
    noise_stds = torch.where(y.flatten(1).any(1), noise_stds, 0)
    zero, gain = y.new_zeros(len(y), *operator.shape), operator.spectrum.gain.expand(len(y)).square().cpu()
    noise_stds = noise_stds.cpu()

    def compute_energy(v: Tensor) -> Tensor:
        return v.cpu().double().square().flatten(1).sum(1)

    def compute_residual(v: Tensor, rho: Tensor) -> Tensor:
        # An unconverged solve leaves signal in the residual, which the convergence test below detects.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return v - operator.forward(operator.solve(zero, v, rho))

    history: list[tuple[Tensor, Tensor]] = []
    for decade in range(1, 8):
        rho = (gain / 10**decade).to(y)
        filtered_noise = compute_residual(white_noise, rho)
        direction_count = compute_energy(filtered_noise)
        if not (noise_stds.isnan() & (direction_count >= _MIN_DIRECTION_COUNT)).any():
            break
        power, e = (
            compute_energy(compute_residual(y, rho)) / direction_count,
            compute_energy(operator.adjoint(filtered_noise)) / direction_count,
        )
        has_converged = e < 1e-8 * gain
        for previous_power, previous_e in history:
            has_converged |= (e < previous_e / 5) & (power > 0.7 * previous_power)
        noise_stds = torch.where(
            noise_stds.isnan() & has_converged & (direction_count >= _MIN_DIRECTION_COUNT),
            power.sqrt().to(noise_stds),
            noise_stds,
        )
        if not noise_stds.isnan().any():
            break
        history.append((power, e))
    return noise_stds.to(y)
