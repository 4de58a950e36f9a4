"""PostMean, the estimator as published: z = x_t, and then K times

x = (AᵀA + ρI)⁻¹(Aᵀy + ρz),    z = (1−β)·x + β·R_θ(x, x_t, t)
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from firmflow.flow import interpolant
from firmflow.flow.posterior import Estimate, Posterior
from firmflow.measurement import Measurement
from firmflow.models.colour import CHANNELS_BY_KIND
from firmflow.models.unet import UNet, make_conv, make_mlp, pixel_shuffle, pixel_unshuffle

_EMBEDDING_WIDTH = 96


class PublishedEstimator(nn.Module):
    """The network is conditioned on neither A nor σ, so one model serves one task.

    Arguments:
        refiner: R_θ, any module (x, x_t, t) ↦ an image.
    """

    def __init__(self, refiner: nn.Module, iterations: int = 5, rho: float = 0.01, beta: float = 0.5) -> None:
        super().__init__()
        self.refiner, self.iterations, self.rho, self.beta = refiner, iterations, rho, beta

    def given(self, measurement: Measurement) -> Posterior:
        rho = torch.full_like(measurement.sigma, self.rho)

        def estimate(x_t: Tensor, t: Tensor) -> Estimate:
            z = x_t
            for _ in range(self.iterations):
                x = measurement.operator.solve(z, measurement.y, rho)
                z = (1 - self.beta) * x + self.beta * self.refiner(x, x_t, t)
            return Estimate(z)

        return estimate

    def condition_for_pretraining(self, measurement: Measurement) -> Posterior:
        """Return the posterior of the first training phase: R_θ receives (Aᵀy, x_t) once, with no solve."""
        backprojection = measurement.operator.adjoint(measurement.y)
        return lambda x_t, t: Estimate(self.refiner(backprojection, x_t, t))


class PlainRefiner(nn.Module):
    """R_θ(x, x_t, t) on the same U-Net as the default's. More than three channels pass through as grey planes."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.embed = make_mlp(2, _EMBEDDING_WIDTH)
        self.input_convs = nn.ModuleDict(
            {str(c): make_conv(8 * c, widths[0]) for c in CHANNELS_BY_KIND.values()}
        )
        self.unet = UNet(widths, _EMBEDDING_WIDTH)
        self.output_convs = nn.ModuleDict(
            {str(c): make_conv(widths[0], 4 * c, gain=0.05) for c in CHANNELS_BY_KIND.values()}
        )

    def forward(self, x: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        if (channels := str(x.shape[1])) not in self.input_convs:
            planes = (image.flatten(0, 1)[:, None] for image in (x, x_t))
            return self(*planes, t.repeat_interleave(x.shape[1])).reshape(x.shape)
        embedding = self.embed(torch.stack([2 * t - 1, interpolant.compute_precision(t).log1p() / 4], 1))
        h, *_ = self.unet([self.input_convs[channels](pixel_unshuffle(torch.cat([x, x_t], 1)))], embedding)
        return x + pixel_shuffle(self.output_convs[channels](h), x)
