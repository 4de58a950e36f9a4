"""A larger standard deviation for a blur whose spectral nulls lie where a photograph has much power.

Linear motion blur removes whole lines of frequencies, and a wide disk removes low ones. Both leave more error
than free-form motion or a Gaussian that removes the same fraction of the spectrum.
"""

import torch
from torch import Tensor, nn
from torch.fft import fftfreq

from firmflow.flow import interpolant
from firmflow.measurement import Measurement
from firmflow.models.fused import DETAIL_PRECISION

_RING_COUNT = 12
_LOW_BAND = 1 / 16, 1 / 8


def compute_null_features(response: Tensor, sigma: Tensor) -> Tensor:
    """Return the attenuated fraction of the low band, and the attenuation's mean std within rings, (B, 2)."""
    axis = fftfreq(response.shape[-1], device=response.device)
    radius, snr = axis.hypot(axis[:, None]).flatten(), response.flatten(1) / sigma[:, None].square()
    low_fraction = (1 / (1 + snr[:, (radius >= _LOW_BAND[0]) & (radius < _LOW_BAND[1])])).mean(1)
    attenuation, ring_index = DETAIL_PRECISION / (DETAIL_PRECISION + snr), (2 * _RING_COUNT * radius).long()
    anisotropy = torch.stack([attenuation[:, ring_index == i].std(1) for i in range(_RING_COUNT)]).mean(0)
    return torch.stack([low_fraction, anisotropy], 1)


class BlurStdScale(nn.Module):
    """A factor of at least 1 for each image's std. It is 1 until it is trained."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(1))

    def forward(self, measurement: Measurement, t: Tensor) -> Tensor:
        if (response := measurement.operator.power_response) is None:
            return torch.ones_like(t)
        log_scale = compute_null_features(response, measurement.sigma) @ self.weight + self.bias
        # The initial weights give exactly 0, where `clamp_min` has no gradient.
        log_scale = torch.where(log_scale < 0, 0, log_scale)
        # x_t has no spectral nulls, so the factor tends to 1 with λ.
        return (log_scale * DETAIL_PRECISION / (DETAIL_PRECISION + interpolant.compute_precision(t))).exp()
