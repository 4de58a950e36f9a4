"""Describe a restoration in plain words that name the page's controls."""

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, assert_never

import numpy as np

from firmflow.blind.blur_spec import BlurEstimate, parse_blur_spec
from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.files.metadata import Metadata
from firmflow.files.preview import quantise_for_display
from firmflow.jobs.measured_kernel import MeasuredKernel
from firmflow.jobs.options import Auto
from firmflow.jobs.restore import FileRestorationResult
from firmflow.jobs.restore_file import RestoreReport
from firmflow.jobs.volume_psf import MeasuredPsf
from firmflow.restoration.diagnostics import (
    Diagnostic,
    HighMisfit,
    KernelMismatch,
    UnderstatedNoise,
    UnspecifiedBlur,
)
from firmflow.web.kernels import EnlargedKernel
from firmflow.web.layers import Layer
from firmflow.web.settings import Settings

_BLUR_LABELS = {"gaussian": "Gaussian", "disk": "Defocus", "motion": "Motion"}
_QUOTED_BLUR_SPEC = re.compile(r"(?<=so )'(none|(?:gaussian|disk|motion):[\d.,]+)'")
_PAGE_TERMS = {
    "add --blur none": "select Separate planes under More",
    "--blur": "Blur",
    "--noise": "Noise",
    "--scale": "Enlarge",
    "--missing": "Fill",
    "--region": "Region",
    "--depth": "Output depth",
    "--samples": "Samples",
    "`samples`": "Samples",
    "the operator": "the blur model",
    "The operator": "The blur model",
    "specify the noise": "enter a value in Noise",
}
_LIBRARY_TERM = re.compile(rf"(?<!\S)({'|'.join(_PAGE_TERMS)})(?!\w)")
# Upper bounds on the median standard deviation, in 255ths of the display range.
_ERROR_DESCRIPTIONS = {
    2: ": most errors are too small to see.",
    8: ": most errors are visible only in fine detail.",
    np.inf: ": fine detail is largely a guess.",
}


class Action(NamedTuple):
    """A button that assigns `settings`, a subset of the fields of `Settings`."""

    label: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class Finding:
    """`is_notice` marks a correction that the job made to the user's settings or data."""

    text: str
    is_warning: bool = False
    action: Action | None = None
    kernel: np.ndarray | None = None
    is_notice: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "is_warning": self.is_warning,
            "is_notice": self.is_notice,
            "action": self.action and self.action._asdict(),
            "kernel_url": None if self.kernel is None else _encode_kernel(self.kernel),
        }


_ESTIMATE_NOISE = Action("Set Noise to auto", {"noise": "auto"})
_ESTIMATE_BLUR = Action("Set Blur to Auto", {"blur": "auto"})


def describe_result(result: FileRestorationResult, settings: Settings) -> list[Finding]:
    """Return the diagnostics, and what was estimated and what was corrected."""
    findings = list(map(describe_diagnostic, result.diagnostics))
    options = result.measurement_options
    if isinstance(options.blur, MeasuredPsf):
        projection = options.blur.psfs.sum((0, 1))
        findings.append(Finding(f"Blur is set to the 3-D kernel in {options.blur}.", kernel=projection))
    elif options.has_blur or settings.blur == "auto":
        findings.append(_describe_blur(result, settings))
    findings += [Finding(translate_message(notice), is_notice=True) for notice in result.notices]
    if options.keeps_measured_values:
        findings.append(Finding("Kept the other pixels unchanged, with their noise.", action=_ESTIMATE_NOISE))
    else:
        verb = "Found and removed" if options.noise in (None, Auto.AUTO) else "Removed"
        findings.append(Finding(f"{verb} noise of about ±{_format_number(result.noise)} levels."))
    if result.missing_mask is not None and result.missing_mask.any():
        findings.append(Finding("Filled in the painted pixels."))
    if options.region is not None:
        findings.append(Finding("Changed nothing outside the Region."))
    if settings.scale != 1:
        findings.append(Finding(f"Enlarged {settings.scale}×."))
    return findings


def describe_warnings(messages: Iterable[str]) -> list[Finding]:
    return [Finding(translate_message(message), True) for message in dict.fromkeys(messages)]


def describe_output(report: RestoreReport) -> list[Finding]:
    """Return how the downloads differ from the input's file."""
    findings = []
    if report.is_rounding_significant:
        text = "Rounding to integers adds significant error, so the download is dithered."
        findings.append(Finding(text, True, Action("Set Output depth to Float", {"depth": "float"})))
    if report.is_promoted_to_float:
        findings.append(
            Finding("The download is floating-point, because rounding would add significant error.")
        )
    if report.is_location_removed:
        findings.append(Finding("The downloads omit the GPS position. Keep GPS position is under More."))
    return findings


def describe_diagnostic(diagnostic: Diagnostic) -> Finding:
    match diagnostic:
        case HighMisfit():
            return _describe_misfit(diagnostic)
        case UnderstatedNoise(noise=noise, estimated_noise=estimated_noise):
            text = (
                f"Noise is set to {_format_number(noise)}, but the image has about "
                f"{_format_number(estimated_noise)}, so noise remains in the result."
            )
            return Finding(text, True, _ESTIMATE_NOISE)
        case KernelMismatch(better_blur=blur):
            if blur == BlurEstimate():
                text = "The image does not appear to be blurred, so removing this blur may damage it."
                return Finding(text, True, Action("Set Blur to None", {"blur": "none"}))
            text = f"Another blur fits the image much better: {format_blur(blur)}."
            return Finding(text, True, _ESTIMATE_BLUR, blur.kernel)
        case UnspecifiedBlur(blur=blur):
            return describe_detected_blur(blur, blur.kernel)
        case _:
            assert_never(diagnostic)


def describe_detected_blur(blur: object, kernel: np.ndarray) -> Finding:
    """`blur` is a result of `estimate_blur`."""
    name = format_blur(blur) if isinstance(blur, BlurEstimate) else f"camera {blur}"
    text = f"The image appears to be blurred: {name}. It is removed only if you set Blur."
    return Finding(text, True, _ESTIMATE_BLUR, kernel)


def describe_error_map(error_levels: np.ndarray, has_warning: bool) -> str:
    """`error_levels` are standard deviations in 255ths of the display range."""
    # Pixels outside a region are not restored, and have a standard deviation of 0.
    if not (values := error_levels[error_levels > 0].clip(max=255)).size:
        return ""
    median, maximum = np.median(values[:: 1 + values.size // 2**18]), values.max()
    sentence = f"A typical pixel may be off by {median:.1f} levels, and the least certain by {maximum:.0f}"
    if has_warning:
        return f"{sentence}, but the warning means that the true error may be much larger."
    return sentence + next(text for bound, text in _ERROR_DESCRIPTIONS.items() if median <= bound)


def format_blur(blur: BlurEstimate) -> str:
    """Return the Blur option's label and its slider values, such as "Motion, 17 pixels at 30°"."""
    if not blur.parameters:
        return "None"
    size, *angles = blur.parameters
    return f"{_BLUR_LABELS[blur.shape]}, {size:g} pixels" + "".join(f" at {angle:g}°" for angle in angles)


def get_parametric_blur(result: FileRestorationResult) -> BlurEstimate | None:
    """Return the blur that was removed, in the input's pixels, if sliders can represent it."""
    options = result.measurement_options
    if not isinstance(options.blur, BlurEstimate) or not options.blur.parameters:
        return None
    size, *angles = options.blur.parameters
    return replace(options.blur, parameters=(round(size / options.scale, 3), *angles))


def translate_message(message: str) -> str:
    """Replace the CLI options, blur specifications and technical terms in a library message."""
    message = _QUOTED_BLUR_SPEC.sub(lambda match: f"“{format_blur(parse_blur_spec(match[1]))}”", message)
    return _LIBRARY_TERM.sub(lambda match: _PAGE_TERMS[match[0]], message)


def _describe_misfit(diagnostic: HighMisfit) -> Finding:
    causes = ["Noise is too low"] * diagnostic.is_noise_specified
    causes += ["Blur is too large"] * (diagnostic.operator_kind == "blur")
    causes += ["the image is too jagged to Enlarge"] * (diagnostic.operator_kind == "downsampling")
    text = f"The result does not match the original as closely as it should. Probably {', or '.join(causes)}."
    return Finding(text, True, _ESTIMATE_NOISE if diagnostic.is_noise_specified else None)


def _describe_blur(result: FileRestorationResult, settings: Settings) -> Finding:
    blur = result.measurement_options.blur
    if isinstance(blur, ShakeEstimate):
        return Finding(f"Found and removed a blur: camera {blur}.", kernel=blur.kernel)
    assert isinstance(blur, BlurEstimate | MeasuredKernel)
    if settings.blur == "file":
        stride = settings.scale if isinstance(blur, EnlargedKernel) else 1
        kernels = blur.kernel.reshape(-1, *blur.kernel.shape[-2:])[:, ::stride, ::stride]
        return Finding(f"Blur is set to the kernel in {blur}.", kernel=kernels.mean(0))
    if (parametric_blur := get_parametric_blur(result)) is None:
        return Finding("Found no blur.")
    # A notice follows if the job replaced a specified blur.
    prefix = "Found and removed a blur:" if settings.blur == "auto" else "Blur is set to"
    return Finding(f"{prefix} {format_blur(parametric_blur)}.", kernel=blur.kernel)


def _format_number(value: float) -> str:
    """Round to two significant digits, without an exponent below 10⁶."""
    return f"{float(f'{value:.2g}'):g}"


def _encode_kernel(kernel: np.ndarray) -> str:
    """Return a data URL of `kernel` as a greyscale PNG."""
    pixels = quantise_for_display(np.pad(kernel, 1)[..., None], (0, kernel.max()))
    content = Layer(pixels[None], 1, Metadata()).encode_plane(0)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"
