"""K-space whose zero frequency, the echo, is not at (H//2, W//2).

A displaced echo multiplies the image by a phase ramp, which hides its smoothness from the model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import fft2, fftshift, ifft2, ifftshift

from firmflow.calibration.problem import Problem
from firmflow.operators.fourier import IMAGE_AXES, Fourier

# The image's own smooth phase can move the echo by up to this many frequencies.
_MAX_NATURAL_SHIFT = 2
# The echo has at least this multiple of the power at the centre, and at its own mirror image.
_MIN_POWER_RATIO = 6.0
_MIN_SIDE = 16


def centre_echo(problem: Problem) -> Problem:
    """Roll k-space and its mask so that the echo is at the centre. The result then lacks the phase ramp."""
    operator = problem.operator
    if not isinstance(operator, Fourier) or min(size := operator.measured.shape) < _MIN_SIDE:
        return problem
    k = torch.complex(*problem.y.cpu().double().nan_to_num(0, 0, 0).unbind(-1))
    if (echo := _find_echo(_compute_power(k, operator), operator.measured)) is None:
        return problem
    shifts = [side // 2 - index for side, index in zip(size, echo, strict=True)]
    y, notice = problem.y.roll(shifts, (2, 3)), f"The echo is at {echo}, so k-space is shifted to centre it"
    # A plain FFT has its origin in a corner of the image too.
    if echo == (0, 0) and operator.coils is None and _is_object_at_corners(k):
        y, notice = _move_origin_to_centre(y), f"{notice}, and so is the image"
    return problem.with_correction(
        f"{notice}.",
        y=y,
        operator=Fourier(operator.measured.roll(shifts, (0, 1)), operator.coils, operator.real),
    )


def _compute_power(k: Tensor, operator: Fourier) -> Tensor:
    """The power at each frequency, (H, W), without any phase ramp that the specified coil maps explain."""
    if operator.coils is not None and len(operator.coils) == k.shape[1]:
        coil_images = fftshift(ifft2(ifftshift(k, IMAGE_AXES)), IMAGE_AXES)
        k = fftshift(fft2((coil_images * operator.coils.conj()).sum(1, keepdim=True)), IMAGE_AXES)
    return k.abs().square().sum((0, 1))


def _find_echo(power: Tensor, measured: Tensor) -> tuple[int, int] | None:
    """The (row, column) of the echo; None unless it is clearly displaced."""
    height, width = power.shape
    neighbourhoods = F.pad(power[None], (1, 1, 1, 1), "circular")[0].unfold(0, 3, 1).unfold(1, 3, 1)
    # An echo has strong neighbours, and a spike has none.
    strengths = neighbourhoods.sum((2, 3)) - neighbourhoods.amax((2, 3))
    row, column = divmod(int((power * (strengths >= strengths.max() / 2)).argmax()), width)
    mirror = (height // 2 * 2 - row) % height, (width // 2 * 2 - column) % width
    if max(abs(row - height // 2), abs(column - width // 2)) <= _MAX_NATURAL_SHIFT:
        return None
    # A real image without low frequencies has two equal peaks. Only a corner layout is its own mirror image.
    is_corner_layout = row in (0, height // 2) and column in (0, width // 2)
    rivals = [(height // 2, width // 2), *([] if is_corner_layout else [mirror])]
    if not is_corner_layout and not any(measured[index] for index in rivals):
        return None
    is_dominant = all(power[row, column] > _MIN_POWER_RATIO * power[index] for index in rivals)
    return (row, column) if is_dominant else None


def _is_object_at_corners(k: Tensor) -> bool:
    """Whether `Fourier` would put the object at the corners. k is in corner layout, so `ifft2` shows the opposite."""
    energy = ifft2(k).abs().square().sum((0, 1))
    row_harmonic, column_harmonic = (torch.fft.fft(energy.sum(axis))[1].real for axis in (1, 0))
    return bool(row_harmonic + column_harmonic < 0)


def _move_origin_to_centre(y: Tensor) -> Tensor:
    """Apply `ifftshift` to the image of centred k-space, (B, coils, H, W, 2)."""
    rows, columns = (
        (torch.arange(side, dtype=torch.float64) - side // 2) * (side // 2) / side for side in y.shape[2:4]
    )
    phase = (2j * torch.pi * (rows[:, None] + columns)).exp()
    k = torch.view_as_complex(y.contiguous())
    return torch.view_as_real(k * phase.to(k))
