"""MRI: A = (mask)·(centred orthonormal FFT)·(each coil's sensitivity).

With one uniform coil AAᵀ is the mask, so δ = Aᵀr/(1 + ρ). For a real image AᵀA has the eigenvalues m̄, the
mask averaged with its mirror image, and δ = Aᵀ(r/(m̄ + ρ)). With sensitivities the solve is CG.
"""

from functools import cached_property

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.fft import fft2, fftshift, ifft2, ifftshift

from firmflow.errors import InputError
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators.arrays import as_tensor
from firmflow.operators.base import LinearMap, Operator
from firmflow.operators.coils import estimate_coil_maps
from firmflow.operators.spectrum import Spectrum

IMAGE_AXES = (-2, -1)


class FourierMap(LinearMap):
    """From (B, 2, H, W), or (B, 1, H, W) if real, to k-space as pairs of reals, (B, coils, H, W, 2).

    Arguments:
        measured: 1 at a measured frequency and 0 elsewhere, (B or 1, 1, H, W), in the working dtype.
        coils: Complex sensitivities, (B or 1, coils, H, W); None for one coil of uniform sensitivity.
        real: Whether x is real.
    """

    valid_mask: Tensor
    data_domain = "k-space"

    def __init__(self, measured: Tensor, coils: Tensor | None = None, real: bool = False) -> None:
        self.measured, self.coils, self.is_complex = measured, coils, not real
        self.has_hermitian_data = real and coils is None
        self.like, self.valid_mask = measured, measured[..., None]
        height, width = measured.shape[-2:]
        self.shape = 1 if real else 2, height, width
        self.data_shape = 1 if coils is None else coils.shape[1], height, width, 2

    def forward(self, x: Tensor) -> Tensor:
        k = fft2(ifftshift(self._apply_coil_maps(x), IMAGE_AXES), norm="ortho")
        return self.apply_mask(torch.view_as_real(fftshift(k, IMAGE_AXES)))

    def adjoint(self, y: Tensor) -> Tensor:
        k = torch.complex(*self.apply_mask(y).unbind(-1))
        return self._combine_coil_images(fftshift(ifft2(ifftshift(k, IMAGE_AXES), norm="ortho"), IMAGE_AXES))

    def apply_normal(self, x: Tensor) -> Tensor:
        # A convolution commutes with the centring shifts, so they cancel.
        return self._combine_coil_images(ifft2(fft2(self._apply_coil_maps(x)) * self._unshifted_mask))

    def correction(self, residual: Tensor, rho: Tensor, tolerance: float) -> Tensor:
        if self.coils is not None:
            return super().correction(residual, rho, tolerance)
        return self.adjoint(residual / (self._eigenvalues[..., None] + expand_for_broadcast(rho, residual)))

    @cached_property
    def spectrum(self) -> Spectrum:
        if self.coils is not None:
            return super().spectrum
        values = self.like.new_tensor([[0.5, 1.0]])
        weights = (self._eigenvalues.flatten(1)[..., None] == values).to(values).mean(1)
        return Spectrum(values * (weights > 0), weights)

    @cached_property
    def _unshifted_mask(self) -> Tensor:
        return ifftshift(self.measured, IMAGE_AXES)

    @cached_property
    def _eigenvalues(self) -> Tensor:
        """Those of AᵀA without sensitivities, laid out as k-space."""
        if self.is_complex:
            return self.measured
        return (
            self.measured
            + fftshift(self._unshifted_mask.flip(IMAGE_AXES).roll((1, 1), IMAGE_AXES), IMAGE_AXES)
        ) / 2

    def _apply_coil_maps(self, x: Tensor) -> Tensor:
        """Each coil's complex image."""
        x = torch.complex(x[:, :1], x[:, 1:]) if self.is_complex else x
        return x if self.coils is None else x * self.coils

    def _combine_coil_images(self, coil_images: Tensor) -> Tensor:
        """The adjoint of `_apply_coil_maps`."""
        x = coil_images if self.coils is None else (coil_images * self.coils.conj()).sum(1, keepdim=True)
        return torch.cat([x.real, x.imag], 1) if self.is_complex else x.real


class Fourier(Operator):
    """Undersampled k-space: y is complex, (H, W), (coils, H, W) or a tensor (B, coils, H, W).

    Arguments:
        measured: True or non-zero at each measured frequency, (H, W), with zero frequency at (H//2, W//2).
        coils: The coils' complex sensitivities, (coils, H, W). If y has several coils and none are given,
            they are estimated from the fully measured centre of k-space.
        real: Whether the image is known to be real.
    """

    def __init__(
        self, measured: ArrayLike | Tensor, coils: ArrayLike | Tensor | None = None, real: bool = False
    ) -> None:
        self.measured, self.real = as_tensor(measured, "The k-space mask") != 0, real
        if self.measured.ndim != 2:
            raise InputError(f"The k-space mask must be (H, W), but has shape {tuple(self.measured.shape)}.")
        if not self.measured.any():
            raise InputError("The k-space mask is all zero, so nothing is measured.")
        self.coils = None if coils is None else as_tensor(coils, "The coil maps")
        if self.coils is not None and (self.coils.shape[1:] != self.measured.shape or not self.coils.any()):
            raise InputError(
                f"The coil maps must be (coils, H, W) for the mask's {tuple(self.measured.shape)}, and not "
                f"all zero. They have shape {tuple(self.coils.shape)}."
            )

    def for_data(self, y: Tensor) -> LinearMap:
        coil_count = y.shape[1]
        if self.coils is not None and len(self.coils) != coil_count:
            raise InputError(f"The data have {coil_count} coils, but there are maps for {len(self.coils)}.")
        if self.coils is None and coil_count > 1:
            coils = estimate_coil_maps(torch.complex(*y.unbind(-1)), self.measured)
            return FourierMap(self.measured.to(y)[None, None], coils, self.real)
        return self._build_map(y)

    def for_image(self, x: Tensor) -> LinearMap:
        self._validate_size("image", x.shape[-2:])
        if x.shape[1] not in ((1,) if self.real else (1, 2)):
            expected_type = "grey" if self.real else "grey or complex"
            raise InputError(
                f"Fourier measures a {expected_type} image, but this one has {x.shape[1]} channels."
            )
        return self._build_map(x)

    def unpack_data(self, y: Tensor, from_numpy: bool) -> tuple[Tensor, bool]:
        if not y.is_complex() or y.ndim not in (2, 3, 4) or y.numel() == 0:
            raise InputError(
                "K-space is a complex array (H, W), (coils, H, W) or (B, coils, H, W), but the data are "
                f"{'complex' if y.is_complex() else 'real'} with shape {tuple(y.shape)}."
            )
        self._validate_size("k-space", y.shape[-2:])
        self._validate_layout(y)
        k = torch.where(self.measured.to(y.device), y, 0)
        return torch.view_as_real(k.reshape(*[1] * (4 - y.ndim), *y.shape)), y.ndim == 4

    def pack_data(self, y: Tensor) -> Tensor:
        return torch.complex(*y.unbind(-1)).squeeze(0)

    def _build_map(self, like: Tensor) -> FourierMap:
        coils = None if self.coils is None else self.coils.to(like.device, like.dtype.to_complex())[None]
        return FourierMap(self.measured.to(like)[None, None], coils, self.real)

    def _validate_layout(self, y: Tensor) -> None:
        is_nonzero = (y != 0).reshape(-1, *y.shape[-2:]).any(0).cpu()
        is_shifted = any(shift(is_nonzero).equal(self.measured) for shift in (fftshift, ifftshift))
        if is_shifted and not is_nonzero.equal(self.measured):
            raise InputError(
                "The k-space mask matches the non-zero values only after an fftshift, so one has zero frequency "
                "in the centre and the other in a corner. Store both in the same layout, or use --kspace auto."
            )

    def _validate_size(self, name: str, size: torch.Size) -> None:
        if size != self.measured.shape:
            raise InputError(f"The {name} is {tuple(size)}, but the mask is {tuple(self.measured.shape)}.")
