"""The return value of `restore`."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from firmflow.restoration.blending import OutputBuffers
from firmflow.restoration.diagnostics import Diagnostic, HighMisfit, ImageChecks
from firmflow.restoration.flux.observation import Observation
from firmflow.restoration.layout import ArrayLayout


@dataclass(frozen=True, eq=False, repr=False)
class Result[Array: (np.ndarray, Tensor)]:
    """Images are in x's units, with y's array type and layout. A notebook displays a preview.

    Attributes:
        mean: The posterior mean, which minimises the expected squared error.
        std: Each value's standard deviation; for a complex image, that of its real and of its imaginary
            part. With the published estimator it is None unless there are two or more samples.
        samples: Posterior samples, along a leading axis.
        noise: The root mean square σ that was used, in y's units: a float, or one value for each image of a batch.
        misfit: The mean's ‖y − Ax‖²/(mσ²). Well above 1, the noise is understated or the blur too wide.
        sample_misfit: The same for each sample, along a leading axis. It is 1 for an exact sampler.
        steps: The number of estimator calls for each sample; 0 without samples.
        channel_noise: `noise` for each of x's channels, along a trailing axis.
        notices: One sentence for each correction that was applied to the data or the operator.
    """

    mean: Array
    std: Array | None
    samples: Array
    noise: float | Array
    misfit: float | Array
    sample_misfit: Array
    steps: int
    channel_noise: Array
    notices: tuple[str, ...] = ()
    _high_misfits: tuple[HighMisfit, ...] = ()
    _image_checks: ImageChecks | None = None
    _observation: Observation | None = None

    @classmethod
    def from_buffers(
        cls,
        output: OutputBuffers,
        layout: ArrayLayout,
        *,
        has_std: bool,
        steps: int,
        notices: tuple[str, ...],
        high_misfits: tuple[HighMisfit, ...],
        image_checks: ImageChecks | None,
        observation: Observation | None = None,
    ) -> Result[Array]:
        """Convert `output` to the user's layout, which determines `Array`."""
        return cls(
            cast(Array, layout.to_user_images(output.mean)),
            cast(Array, layout.to_user_images(output.std)) if has_std else None,
            cast(Array, layout.to_user_images(output.samples)),
            cast("float | Array", layout.to_user_scalars(output.noise_std)),
            cast("float | Array", layout.to_user_scalars(output.image_misfits[0])),
            cast(Array, layout.to_user_scalars(output.image_misfits[1:])),
            steps,
            cast(Array, layout.to_user_scalars(output.noise_variance.sqrt(), image_axis=0)),
            notices,
            high_misfits,
            image_checks,
            observation,
        )

    def measure(self, labels: ArrayLike | Tensor) -> np.recarray:
        """Return each region's flux, the sum of x over its pixels, with a 90 % interval.

        The sum of `mean` underestimates faint objects, so it is corrected by the residual y − A·mean.

        Arguments:
            labels: Integers of the restored image's size, or one such image for each image of a batch. Each
                value above 0 is a region.

        Returns:
            A row for each image, channel and region, with the fields `image`, `channel`, `label`, `area`,
            `flux`, `flux_std`, `low`, `high` and `is_clipped`.
        """
        from firmflow.restoration.flux.table import measure_fluxes  # Imports SciPy.

        return measure_fluxes(self._observation, self.mean, self.std, labels)

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """Evidence that the data contradict the specified noise or blur; empty if there is none.

        Every image's misfit is checked. The noise and blur checks run on first access, on the middle
        image of a batch.
        """
        return self.compute_diagnostics()

    def compute_diagnostics(self, *, check_blur: bool = True) -> tuple[Diagnostic, ...]:
        """`diagnostics`. Pass `check_blur=False` to skip the spectral fit, as after `estimate_blur`."""
        diagnostics: list[Diagnostic | None] = list(self._high_misfits)
        if self._image_checks is not None:
            if not self._high_misfits:
                diagnostics.append(self._image_checks.noise_diagnostic)
            if check_blur:
                diagnostics.append(self._image_checks.blur_diagnostic)
        return tuple(diagnostic for diagnostic in diagnostics if diagnostic is not None)

    def __repr__(self) -> str:
        noise, misfit = (
            np.array2string(_to_numpy(value), precision=3) for value in (self.noise, self.misfit)
        )
        return f"Result(shape={tuple(self.mean.shape)}, samples={len(self.samples)}, noise={noise}, misfit={misfit})"

    def _repr_png_(self) -> bytes:
        from firmflow.files.preview import render_overview

        images = [_get_first_image(image) for image in (self.mean, *self.samples[:2])]
        return render_overview(images, None if self.std is None else _get_first_image(self.std))


def _to_numpy(value: float | np.ndarray | Tensor) -> np.ndarray:
    return value.cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def _get_first_image(image: np.ndarray | Tensor) -> np.ndarray:
    """The image, or the first image of a batch, as (H, W, C)."""
    if isinstance(image, Tensor):
        image = (image[0] if image.ndim == 4 else image).movedim(0, -1)
    return np.atleast_3d(_to_numpy(image))
