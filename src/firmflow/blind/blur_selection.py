"""Choose among no blur, a parametric blur and a free-form kernel."""

import numpy as np
import torch

from firmflow.blind.blur import estimate_parametric_blur, find_best_blur
from firmflow.blind.blur_spec import BlurEstimate
from firmflow.blind.patches import Image, split_batch
from firmflow.blind.shake.cells import CellGrid, has_several_cells
from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.blind.shake.pyramid import compute_luminance
from firmflow.blind.shake.region import MAX_BLUR_SCORE, ImageRegion
from firmflow.blind.shake.search import STARTS, refine_kernel, search_kernel
from firmflow.blind.shake.support import pad_corners
from firmflow.numerics.devices import disable_autocast

# A smaller image has too few edges for a free-form kernel.
_MIN_SHAKE_IMAGE_SIZE = 128
# A free-form kernel imitates any parametric one, less accurately, so it must score this much lower.
_MAX_SCORE_RATIO = 0.96
# Weaker evidence goes with a less accurate kernel.
_SCORES, _KERNEL_ERRORS = (0.55, 0.75), (2, 3)


@torch.no_grad()
@disable_autocast()
def estimate_blur(y: Image, noise: float | None = None) -> BlurEstimate | ShakeEstimate:
    """The Gaussian, disc, linear motion or camera shake that blurred y.

    It is `none` if y is sharp, constant or under 32 pixels across.

    Arguments:
        y: A NumPy image (H, W) or (H, W, C), or a tensor (C, H, W) or (B, C, H, W). NaN is missing. A batch
            has one blur, as it has one `Blur`; camera shake is estimated from its middle image.
        noise: σ in y's units, if it is known. It guides the parametric fit, and need not be exact.
    """
    parametric = estimate_parametric_blur(y, noise)
    images, _ = split_batch(y)
    image = images[len(images) // 2]
    if min(image.shape[1:]) < _MIN_SHAKE_IMAGE_SIZE:
        return parametric
    region = whole = ImageRegion(compute_luminance(image))
    if has_several_cells(whole.pyramid.shape):
        region = whole.crop_informative_part()
    if region.likelihood is None:
        return parametric
    parametric_score = local_score = region.score_kernel(parametric.kernel)
    kernels = [search_kernel(region.pyramid, start) for start in STARTS]
    if region is not whole:
        # At the coarse levels the whole image has many more edges.
        kernels.append(search_kernel(whole.pyramid, STARTS[0]))
        # The region can be defocused in a photograph whose subject is sharp, and that is not camera shake.
        local_score = region.score_kernel(find_best_blur(region.likelihood)[0].kernel)
    scores = list(map(region.score_shake, kernels))
    if min(scores) > min(MAX_BLUR_SCORE, _MAX_SCORE_RATIO * min(parametric_score, local_score)):
        return parametric if parametric_score < MAX_BLUR_SCORE else BlurEstimate()
    kernel = kernels[scores.index(min(scores))]
    if region is whole:
        return _finalise_estimate(region, kernel)
    grid = CellGrid(whole, kernel)
    # Each cell is another start, and can find the kernel that the region's search missed.
    kernel = min([kernel, *grid.kernels.values()], key=region.score_shake)
    return grid.add_cells(_finalise_estimate(region, kernel))


def _finalise_estimate(region: ImageRegion, kernel: np.ndarray) -> ShakeEstimate:
    error = round(float(np.interp(region.score_kernel(kernel), _SCORES, _KERNEL_ERRORS)), 2)
    return ShakeEstimate(pad_corners(refine_kernel(region.pyramid, kernel)), error)
