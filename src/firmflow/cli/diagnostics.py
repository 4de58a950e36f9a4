"""Format diagnostics as warnings that name the CLI's options."""

from typing import assert_never

from firmflow.restoration.diagnostics import (
    Diagnostic,
    HighMisfit,
    KernelMismatch,
    OperatorKind,
    UnderstatedNoise,
    UnspecifiedBlur,
)

_MISFIT_CAUSES: dict[OperatorKind, list[str]] = {
    "identity": [],
    "blur": ["--blur is too wide"],
    "downsampling": ["the image was downsampled without an antialiasing filter"],
    "k-space": ["--kspace includes frequencies that were not measured, or the object moved"],
    "sinogram": ["--angles has the wrong values or order, or the object moved"],
    "other": ["the operator differs from the real measurement"],
}


def format_diagnostic(diagnostic: Diagnostic) -> str:
    match diagnostic:
        case HighMisfit(misfit=misfit, operator_kind=kind, is_noise_specified=is_noise_specified):
            causes = ["--noise is too low (omit it to have it estimated)"] * is_noise_specified
            causes += _MISFIT_CAUSES[kind]
            return (
                f"The misfit is {misfit:.1f}, but up to about 1 is expected. Probably {', or '.join(causes)}."
            )
        case UnderstatedNoise(noise=noise, estimated_noise=estimated_noise):
            return (
                f"The estimated noise is {estimated_noise:.3g}, so {noise:.3g} is understated and the misfit "
                "is unreliable. Pass --noise auto to use the estimate."
            )
        case KernelMismatch(better_blur=blur):
            return (
                f"The image's spectrum does not match the specified blur. --blur {blur} fits it much better."
            )
        case UnspecifiedBlur(blur=blur):
            return f"The image appears to be blurred ({blur}). To deblur it, add --blur auto."
        case _:
            assert_never(diagnostic)
