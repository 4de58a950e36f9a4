"""Train the classifier of downsampling filters: python -m firmflow.training.filter_classifier IMAGES OUTPUT STEPS

Examples are grey crops that were downsampled by Pillow or without a filter, some with blur, noise or JPEG
compression.
"""

import argparse
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.random import Generator
from PIL import Image, ImageFilter
from torch import Tensor

from firmflow.blind.filter_classifier import FILTER_CLASSES, MAX_PATCH_SIZE, FilterClassifier
from firmflow.files.images import list_images
from firmflow.training.muon import Muon
from firmflow.training.tasks.batch import sample_log_uniform, sample_weighted
from firmflow.training.tasks.jpeg import compress_jpeg

_BATCH_PIXELS = 64_000
_PEAK_LEARNING_RATE = 6e-3
_WARMUP_STEPS = 30
_LOCAL_LOSS_WEIGHT = 2
_Resampling = Image.Resampling
# None is bilinear interpolation without antialiasing.
_FILTER_WEIGHTS = {
    _Resampling.BICUBIC: 0.25,
    _Resampling.LANCZOS: 0.12,
    _Resampling.BILINEAR: 0.06,
    _Resampling.BOX: 0.22,
    _Resampling.NEAREST: 0.27,
    None: 0.08,
}


def sample_example(image: Image.Image, size: int, rng: Generator) -> tuple[Tensor, int, int]:
    """Return a (size, size) downsampled crop of the grey `image`, its factor and the index of its class."""
    factor = min(sample_weighted(rng, {2: 0.55, 3: 0.15, 4: 0.24, 6: 0.06}), min(image.size) // size)
    side, resampling = factor * size, sample_weighted(rng, _FILTER_WEIGHTS)
    left, top = (int(rng.integers(length - side + 1)) for length in image.size)
    crop = image.crop((left, top, left + side, top + side)).transpose(Image.Transpose(int(rng.integers(7))))
    if is_blurred := rng.random() < 0.15:
        crop = crop.filter(ImageFilter.GaussianBlur(factor * sample_log_uniform(rng, 0.6, 4)))
    if resampling is None:
        small = crop.transform((size, size), Image.Transform.EXTENT, (0, 0, side, side), _Resampling.BILINEAR)
        name = "box" if factor == 2 else "unfiltered"
    else:
        # A colour image's luminance has less quantisation noise than a grey image.
        small = crop.convert("F" if rng.random() < 0.3 else "L").resize((size, size), resampling)
        name = {_Resampling.BOX: "box", _Resampling.NEAREST: "unfiltered"}.get(resampling, "antialiased")
    y = np.asarray(small, np.float32) / 255
    if rng.random() < 0.55:
        y = (y + sample_log_uniform(rng, 0.001, 0.04) * rng.standard_normal(y.shape, np.float32)).clip(0, 1)
    patch = torch.from_numpy(y)[None]
    if rng.random() < 0.2:
        patch, _ = compress_jpeg(patch.clamp(0, 1), rng.uniform(60, 98), rng)
    # A blurred scene has nothing to alias.
    return patch[0], factor, FILTER_CLASSES.index("antialiased" if is_blurred else name)


def train_filter_classifier(image_directory: Path, step_count: int, seed: int = 0) -> FilterClassifier:
    images = [Image.open(path).convert("L") for path in list_images(image_directory, recursive=True)]
    images = [image for image in images if min(image.size) >= 2 * MAX_PATCH_SIZE]
    rng = np.random.default_rng(seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = FilterClassifier()
    matrices = [weight for weight in network.parameters() if weight.ndim > 1]
    biases = [weight for weight in network.parameters() if weight.ndim == 1]
    optimisers = Muon(matrices, 0, 0.01), torch.optim.AdamW(biases, 0, weight_decay=0)
    for step in range(step_count):
        size = sample_weighted(rng, {20: 0.1, 32: 0.5, 48: 0.3, MAX_PATCH_SIZE: 0.1})
        indices = rng.integers(len(images), size=_BATCH_PIXELS // size**2)
        patches, factors, labels = zip(*(sample_example(images[i], size, rng) for i in indices), strict=True)
        network.zero_grad()
        logits, local_logits = network(torch.stack(patches)[:, None], torch.tensor(factors))
        targets = torch.tensor(labels)
        # The loss at each position trains the features much faster than the image's loss alone does.
        local_loss = F.cross_entropy(local_logits.mT, targets[:, None].expand(local_logits.shape[:2]))
        (F.cross_entropy(logits, targets) + _LOCAL_LOSS_WEIGHT * local_loss).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = _PEAK_LEARNING_RATE * min(
                (step + 1) / _WARMUP_STEPS, 1 - step / step_count
            )
            optimiser.step()
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of sharp images")
    parser.add_argument("output", type=Path, help="the weights file to write")
    parser.add_argument("steps", type=int)
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists.")
    safetensors.torch.save_file(
        train_filter_classifier(options.images, options.steps).state_dict(), options.output
    )


if __name__ == "__main__":
    main()
