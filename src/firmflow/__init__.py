"""Restore an image from a linear measurement, with error bars.

Names load on first use, so that importing firmflow does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firmflow.blind.blur_selection import estimate_blur as estimate_blur
    from firmflow.errors import InputError as InputError
    from firmflow.measurement.noise import Photons as Photons
    from firmflow.models.checkpoint import Model as Model
    from firmflow.models.checkpoint import load as load
    from firmflow.operators.fourier import Fourier as Fourier
    from firmflow.operators.imaging import Blur as Blur
    from firmflow.operators.imaging import Downsample as Downsample
    from firmflow.operators.imaging import Missing as Missing
    from firmflow.operators.linear import Linear as Linear
    from firmflow.operators.matrix import Matrix as Matrix
    from firmflow.operators.optics import Optics as Optics
    from firmflow.operators.optics import make_microscope_psf as make_microscope_psf
    from firmflow.operators.radon import Radon as Radon
    from firmflow.operators.volume import Stack as Stack
    from firmflow.restoration import restore as restore
    from firmflow.restoration.diagnostics import HighMisfit as HighMisfit
    from firmflow.restoration.diagnostics import KernelMismatch as KernelMismatch
    from firmflow.restoration.diagnostics import UnderstatedNoise as UnderstatedNoise
    from firmflow.restoration.diagnostics import UnspecifiedBlur as UnspecifiedBlur
    from firmflow.restoration.result import Result as Result
    from firmflow.training.tasks.fixed_operator import Case as Case

_MODULE_BY_NAME = {
    "Blur": "operators.imaging",
    "Case": "training.tasks.fixed_operator",
    "Downsample": "operators.imaging",
    "Fourier": "operators.fourier",
    "HighMisfit": "restoration.diagnostics",
    "InputError": "errors",
    "KernelMismatch": "restoration.diagnostics",
    "Linear": "operators.linear",
    "Matrix": "operators.matrix",
    "Missing": "operators.imaging",
    "Model": "models.checkpoint",
    "Optics": "operators.optics",
    "Photons": "measurement.noise",
    "Radon": "operators.radon",
    "Result": "restoration.result",
    "Stack": "operators.volume",
    "UnderstatedNoise": "restoration.diagnostics",
    "UnspecifiedBlur": "restoration.diagnostics",
    "estimate_blur": "blind.blur_selection",
    "estimate_noise": "blind.noise",
    "from_deepinv": "adapters.deepinv",
    "load": "models.checkpoint",
    "make_microscope_psf": "operators.optics",
    "restore": "restoration",
    "train": "training",
}
# Listing from_deepinv would make `import *` and help() need deepinv.
__all__ = [name for name in _MODULE_BY_NAME if name != "from_deepinv"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'firmflow' has no attribute {name!r}")
    return getattr(import_module(f"firmflow.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
