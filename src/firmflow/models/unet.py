"""A small conditional U-Net. Nothing in it pools over the image, so it is local and can be tiled."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def zero_parameters[Layer: nn.Module](layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def make_conv(input_width: int, output_width: int, size: int = 3, gain: float = 1.0) -> nn.Conv2d:
    """Return a convolution that preserves the image's size, and initially multiplies its std by `gain`."""
    layer = nn.Conv2d(input_width, output_width, size, padding=size // 2)
    nn.init.normal_(layer.weight, std=gain / (size * input_width**0.5))
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


def pad_to_multiple(x: Tensor, multiple: int = 2) -> Tensor:
    """Repeat the last row and column until the height and width are multiples of `multiple`."""
    rows, columns = -x.shape[-2] % multiple, -x.shape[-1] % multiple
    return F.pad(x, (0, columns, 0, rows), mode="replicate") if rows or columns else x


def pixel_unshuffle(x: Tensor, multiple: int = 2) -> Tensor:
    """A 2× pixel-unshuffle of (B, C, H, W), `pad_to_multiple` first, into channels-last memory.

    Each pair of neighbours moves as one complex number, which makes the copies ten times faster.
    """
    pairs = torch.view_as_complex(pad_to_multiple(x, multiple).contiguous().unflatten(3, (-1, 2)))
    planes = pairs.unflatten(2, (-1, 2)).transpose(2, 3).flatten(1, 2)
    return torch.view_as_real(planes.permute(0, 2, 3, 1).contiguous()).flatten(3).permute(0, 3, 1, 2)


def pixel_shuffle(h: Tensor, reference: Tensor) -> Tensor:
    """Undo `pixel_unshuffle`, to the size and dtype of `reference`."""
    batch, _, rows, columns = h.shape
    x = h.unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3).reshape(batch, -1, 2 * rows, 2 * columns)
    return x[..., : reference.shape[-2], : reference.shape[-1]].to(reference.dtype)


def apply_soft_rms_norm(h: Tensor) -> Tensor:
    """Limit the root mean square at each position to 2, so that activations cannot grow from layer to layer."""
    return _SoftRmsNorm.apply(h.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _SoftRmsNorm(torch.autograd.Function):
    """h/√(1 + mean(h²)/4) along the last axis. Autograd's gradient would take a tenth of a CPU training step."""

    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        factor = (1 + torch.linalg.vector_norm(h, dim=-1, keepdim=True).square() / (4 * h.shape[-1])).rsqrt()
        ctx.save_for_backward(out := h * factor, factor)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        out, factor = ctx.saved_tensors
        projection = (gradient * out).sum(-1, keepdim=True) / (-4 * out.shape[-1])
        return torch.addcmul(gradient, out, projection).mul_(factor)


class ResidualBlock(nn.Module):
    """h + conv(SiLU(scale·conv(soft_rms_norm(h)) + shift)), with the scale and shift set by an embedding."""

    def __init__(self, width: int, embedding_width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = make_conv(width, width, gain=2), make_conv(width, width, gain=0.3)
        # Near zero SiLU is linear plus an even function, and a denoiser is odd. Without a negative initial
        # bias, training plateaus for hundreds of steps at the best linear filter.
        nn.init.constant_(self.conv1.bias, -1)  # type: ignore[arg-type]
        self.modulation = zero_parameters(nn.Linear(embedding_width, 2 * width))

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, 1)
        if len(h) > 1 or torch.is_grad_enabled():
            inner = torch.addcmul(shift, self.conv1(apply_soft_rms_norm(h)), 1 + scale)
        else:
            # A single image's scale and shift are folded into the weights, which saves a pass over its features.
            weight, bias = self.conv1.weight, self.conv1.bias[:, None, None]  # type: ignore[index]
            inner = F.conv2d(
                apply_soft_rms_norm(h),
                weight * (1 + scale[0, :, None]),
                (bias * (1 + scale) + shift).flatten(),
                padding=1,
            )
        return self.conv2(F.silu(inner, inplace=not inner.requires_grad)).add_(h)


class UpsampleBlock(nn.Module):
    """skip + a 2×2 transposed convolution, as one matrix product, which a CPU does several times faster."""

    def __init__(self, coarse_width: int, fine_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(coarse_width, fine_width, 2, 2))
        nn.init.normal_(self.weight, std=0.4 / coarse_width**0.5)
        self.bias = nn.Parameter(torch.zeros(fine_width))

    def forward(self, h: Tensor, skip: Tensor) -> Tensor:
        matrix = self.weight.permute(2, 3, 1, 0).flatten(0, 2)
        blocks = F.linear(h.permute(0, 2, 3, 1), matrix, self.bias.repeat(4)).unflatten(3, (2, 2, -1))
        # The sum takes the layout of its first term, so it interleaves the blocks with no copy.
        total = pad_to_multiple(skip).permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        total = (total + blocks.transpose(2, 3)).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        return total[..., : skip.shape[2], : skip.shape[3]]


class UNet(nn.Module):
    """One encoder block and one decoder block for each width. Every level has an input and an output."""

    def __init__(self, widths: Sequence[int], embedding_width: int) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(ResidualBlock(width, embedding_width) for width in widths)
        self.decoder = nn.ModuleList(ResidualBlock(width, embedding_width) for width in widths[:-1])
        self.downsamplers, self.upsamplers = nn.ModuleList(), nn.ModuleList()
        for fine_width, coarse_width in pairwise(widths):
            self.downsamplers.append(downsampler := nn.Conv2d(fine_width, coarse_width, 2, stride=2))
            nn.init.normal_(downsampler.weight, std=0.7 / (4 * fine_width) ** 0.5)
            self.upsamplers.append(UpsampleBlock(coarse_width, fine_width))

    def forward(self, inputs: Sequence[Tensor], embedding: Tensor) -> list[Tensor]:
        """Return each level's features, finest first. The coarser levels' `inputs` may be omitted."""
        feature_maps = [self.encoder[0](inputs[0], embedding)]
        for i, downsampler in enumerate(self.downsamplers, 1):
            h = downsampler(pad_to_multiple(feature_maps[-1]))
            feature_maps.append(self.encoder[i](h.add_(inputs[i]) if i < len(inputs) else h, embedding))
        for i in reversed(range(len(self.upsamplers))):
            feature_maps[i] = self.decoder[i](
                self.upsamplers[i](feature_maps[i + 1], feature_maps[i]), embedding
            )
        return feature_maps


def make_mlp(input_width: int, width: int) -> nn.Sequential:
    """Return the two layers that map conditions to an embedding."""
    return nn.Sequential(nn.Linear(input_width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
