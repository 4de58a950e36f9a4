"""Coil sensitivities from the centre of k-space, by ESPIRiT (Uecker et al., 2014).

Small patches of the coils' k-space lie in a subspace. Projection onto it acts at each pixel as a
coils×coils matrix G, and the sensitivities there obey G·S = S: they are its leading eigenvector.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from firmflow.errors import InputError

MAX_CALIBRATION_RADIUS = 12
# Singular values below this fraction of the largest are treated as noise.
_SINGULAR_VALUE_THRESHOLD = 0.01


def estimate_coil_maps(k: Tensor, measured: Tensor) -> Tensor:
    """Maps (B, coils, H, W) with Σ|S|² = 1, for complex k-space of that shape and its mask, (H, W)."""
    height, width = measured.shape
    rows, columns = ((torch.arange(size) - size // 2).abs() for size in (height, width))
    is_usable = measured & k.isfinite().all((0, 1)).cpu()
    max_radius = min(MAX_CALIBRATION_RADIUS, (height - 1) // 2, (width - 1) // 2)
    radius = min(
        max_radius, int(torch.where(is_usable, height, torch.maximum(rows[:, None], columns)).min()) - 1
    )
    if radius < 2:
        raise InputError("Coil maps cannot be estimated unless the central 5×5 frequencies are all measured.")
    calibration_regions = k[..., rows <= radius, :][..., columns <= radius]
    if not calibration_regions.flatten(1).any(1).all():
        raise InputError(
            "The centre of k-space is zero, so coil maps cannot be estimated. Check that k-space is centred."
        )
    return torch.stack(
        [
            _run_espirit(calibration / calibration.abs().max(), height, width)
            for calibration in calibration_regions
        ]
    )


def _run_espirit(calibration: Tensor, height: int, width: int) -> Tensor:
    coil_count, calibration_size, _ = calibration.shape
    patch_size = min(6, calibration_size // 3 + 1)
    patches = (
        calibration.unfold(1, patch_size, 1)
        .unfold(2, patch_size, 1)
        .permute(0, 3, 4, 1, 2)
        .flatten(3)
        .flatten(0, 2)
    )
    u, s, _ = torch.linalg.svd(patches, full_matrices=False)
    u = u[:, s >= _SINGULAR_VALUE_THRESHOLD * s[0]]
    projection = (u @ u.mH).view(coil_count, patch_size, patch_size, coil_count, patch_size, patch_size)
    lags = torch.arange(patch_size)[:, None] - torch.arange(patch_size)
    by_column = torch.einsum(
        "aijbkl,xjl->ikxab", projection, _compute_fourier_basis(width, lags).to(calibration)
    )

    # Power iteration starts from the coils' blurred images, and keeps their phase: x is then nearly real.
    offsets = torch.arange(calibration_size) - calibration_size // 2
    window = (offsets * torch.pi / (calibration_size + 1)).cos().square()
    row_basis, column_basis = (
        (_compute_fourier_basis(size, offsets) * window).to(calibration) for size in (height, width)
    )
    blurred = (row_basis @ calibration @ column_basis.T).permute(1, 2, 0)[..., None]
    maps = []
    for row_phases, vector in zip(_compute_fourier_basis(height, lags).to(calibration), blurred, strict=True):
        g = torch.tensordot(row_phases, by_column)  # One row at a time: all of G would be H·W·coils² values.
        for _ in range(8):
            vector = F.normalize(g @ vector, dim=1)
        maps.append(vector[..., 0].T)
    return torch.stack(maps, 1)


def _compute_fourier_basis(size: int, frequencies: Tensor) -> Tensor:
    """exp(2πi·f·p/size) at each position p from the centre, (size, *frequencies.shape)."""
    positions = (torch.arange(size) - size // 2).view(-1, *[1] * frequencies.ndim)
    return torch.exp(2j * torch.pi / size * (positions * frequencies).double())
