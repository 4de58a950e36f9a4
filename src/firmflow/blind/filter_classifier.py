"""A small network that tells from a downsampled image how much its filter suppressed aliasing.

A power spectrum cannot tell a sharp scene from a weak filter, but the profiles of single edges can.
"""

import math
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firmflow.blind.patches import LUMINANCE_WEIGHTS, Image, sample_patches
from firmflow.models.checkpoint import SkipInitialisation
from firmflow.numerics.filters import box_filter

FILTER_CLASSES = "antialiased", "box", "unfiltered"
DEFAULT_WEIGHTS_PATH = Path(__file__).parents[1] / "data" / "filter_classifier.safetensors"
MAX_PATCH_SIZE = 80
_MIN_PATCH_SIZE = 16
_MAX_PATCH_COUNT = 9
_WIDTH = 20
# The side of the patch of gradients that one feature depends on.
_RECEPTIVE_FIELD = 9


class FilterClassifier(nn.Module):
    """Local features of the contrast-normalised gradients, pooled with learnt confidences."""

    def __init__(self) -> None:
        super().__init__()
        self.feature_layers = nn.Sequential(
            nn.Conv2d(3, _WIDTH, 3),
            nn.SiLU(),
            nn.Conv2d(_WIDTH, 2 * _WIDTH, 3, stride=2),
            nn.SiLU(),
            nn.Conv2d(2 * _WIDTH, 2 * _WIDTH, 1),
            nn.SiLU(),
            nn.Conv2d(2 * _WIDTH, _WIDTH, 3),
        )
        self.head = nn.Sequential(
            nn.Linear(_WIDTH + 2, 2 * _WIDTH), nn.SiLU(), nn.Linear(2 * _WIDTH, len(FILTER_CLASSES))
        )

    def forward(self, patches: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of each image, (B, 3), and of each position in it, (B, m, 3).

        Arguments:
            patches: Grey patches of each image, (B, n, h, w), with NaN where a pixel is missing.
            factor: Each image's downsampling factor, (B,).
        """
        gradients = torch.stack([patches.diff(dim=2)[..., 1:], patches.diff(dim=3)[..., 1:, :]], 2)
        is_unusable = F.max_pool2d(gradients.sum(2).isnan().float(), _RECEPTIVE_FIELD, 2).flatten(1)
        gradients = gradients.nan_to_num()
        gradients = gradients / gradients.square().mean((1, 2, 3, 4), keepdim=True).sqrt().clamp_min(1e-12)
        gradients = gradients.flatten(0, 1)
        contrast = (box_filter(box_filter(gradients.square().mean(1, keepdim=True))) + 1e-3).sqrt()
        inputs = torch.cat([3 * gradients / contrast, contrast.log()], 1)
        outputs = self.feature_layers(inputs.contiguous(memory_format=torch.channels_last))
        outputs = outputs.movedim(1, -1).reshape(len(patches), -1, _WIDTH)
        confidence, features = outputs[..., 0], outputs[..., 1:]
        pooled = ((confidence - 1e4 * is_unusable).softmax(1)[:, None] @ features)[:, 0]
        log_count = (1 - is_unusable).sum(1).clamp(1, MAX_PATCH_SIZE**2 / 4).log()
        conditions = torch.stack([factor == 2, factor == 3, log_count - 6], 1)
        return self.head(torch.cat([4 * pooled, conditions], 1)), features[..., : len(FILTER_CLASSES)]


def classify_filter(image: Image, factor: int, missing_mask: Image | None = None) -> Tensor | None:
    """The probability of each of `FILTER_CLASSES` for `image`, (C, H, W); None if it is too small or constant.

    `missing_mask` is (H, W).
    """
    if min(image.shape[1:]) < _MIN_PATCH_SIZE:
        return None
    patches = sample_patches(image, (MAX_PATCH_SIZE,) * 2, _MAX_PATCH_COUNT, missing_mask)
    luminance = torch.from_numpy(
        patches.swapaxes(1, 3) @ LUMINANCE_WEIGHTS if patches.shape[1] == 3 else patches[:, 0]
    )
    values = luminance[luminance.isfinite()]
    if len(values) < luminance[0].numel() / 8 or not 0 < (scale := values.std()) < math.inf:
        return None
    with torch.no_grad():
        logits, _ = _load_classifier()(
            ((luminance - values.mean()) / scale).float()[None], torch.tensor([factor])
        )
    return logits[0].softmax(0)


@cache
def _load_classifier() -> FilterClassifier:
    # On the meta device the layers use no random numbers.
    with torch.device("meta"), SkipInitialisation():
        classifier = FilterClassifier()
    classifier.load_state_dict(safetensors.torch.load_file(DEFAULT_WEIGHTS_PATH), assign=True)
    return classifier
