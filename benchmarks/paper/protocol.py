"""The paper's images and measurements. Values are in [0, 255], the range of the models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.tasks import PhotographCase, Task, list_files, make_gaussian_kernel, read_image
from firmflow.evaluation.scorer import GroundTruth

TASKS = "denoise", "deblur", "super-resolve", "random", "box"
PEAK = 255
WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
# The paper states σ for images in [−1, 1].
_HALF_RANGE = PEAK / 2
_SCORING_PROTOCOL = {"peak": PEAK, "clip_range": (0, PEAK), "round_to_8_bits": False}


@dataclass(frozen=True, kw_only=True, eq=False)
class PaperCase(PhotographCase):
    """Estimates are clipped to [0, `PEAK`] before scoring, and are not rounded."""

    @property
    def degraded_psnr(self) -> float:
        """The PSNR of the unclipped y, with mid-grey at unmeasured pixels.

        The published figures follow PnP-Flow's code, which maps a downsampled y from [−1, 1] to [0, 1] twice.
        """
        degraded = np.full_like(self.truth, _HALF_RANGE)
        degraded[:: self.factor, :: self.factor] = self.y if self.factor == 1 else (self.y + PEAK) / 2
        if self.missing_mask is not None:
            degraded[self.missing_mask] = _HALF_RANGE
        return GroundTruth(truth=self.truth, peak=PEAK).compute_psnr(degraded)


@dataclass(frozen=True)
class PaperDataset:
    """One dataset and the parameters of its tasks.

    Attributes:
        split_paths: Maps the source files to the sorted lists "train", "val" and "test".
    """

    image_size: int
    blur_std: float
    factor: int
    box_size: int
    split_paths: Callable[[list[Path]], dict[str, list[Path]]]

    def prepare_images(self, source_directory: Path, directory: Path) -> None:
        """Write the resized centre crops of each split as PNG files. Existing files are skipped."""
        for split, paths in self.split_paths(list_files(source_directory, "*.jpg")).items():
            (directory / split).mkdir(parents=True, exist_ok=True)
            output_paths = [
                directory / split / f"{index:06}-{path.stem}.png" for index, path in enumerate(paths)
            ]
            if set((directory / split).glob("*.png")) - set(output_paths):
                raise SystemExit(
                    f"{directory / split} contains images that are not from {source_directory}. Use an empty directory."
                )
            for path, output_path in zip(paths, output_paths, strict=True):
                if output_path.exists():
                    continue
                with Image.open(path) as image:
                    top = (image.height - image.width) // 2
                    square = image.convert("RGB").crop((0, top, image.width, top + image.width))
                resized = square.resize((self.image_size, self.image_size), Image.Resampling.BILINEAR)
                resized.save(temporary_path := output_path.with_suffix(".part"), "PNG", compress_level=1)
                temporary_path.rename(output_path)

    def make_case(self, task: str, name: str, image: np.ndarray) -> PaperCase:
        """`name` seeds the noise and the mask."""
        degradation, kernel = {
            "denoise": (Task(0.2 * _HALF_RANGE), None),
            "deblur": (Task(0.05 * _HALF_RANGE), make_gaussian_kernel(self.blur_std)),
            "super-resolve": (Task(0.05 * _HALF_RANGE, factor=self.factor), np.ones((1, 1))),
            "random": (Task(0.01 * _HALF_RANGE, missing_fraction=0.7), None),
            "box": (Task(0.05 * _HALF_RANGE), None),
        }[task]
        case = PaperCase(**vars(degradation.make_case(name, image, kernel)) | _SCORING_PROTOCOL)
        if task != "box":
            return case
        missing_mask = np.pad(
            np.ones((self.box_size, self.box_size), bool), (len(image) - self.box_size) // 2
        )
        return replace(case, missing_mask=missing_mask, y=np.where(missing_mask[..., None], 0, case.y))

    def load_cases(self, task: str, directory: Path, image_count: int | None) -> list[PaperCase]:
        return [
            self.make_case(task, path.stem, PEAK * read_image(path))
            for path in list_files(directory)[:image_count]
        ]


def _split_celeba(paths: list[Path]) -> dict[str, list[Path]]:
    """Split by CelebA's image id, which is the last field of each file name."""
    ordered = sorted((int(path.stem.rpartition("_")[2]), path) for path in paths)
    return {
        "train": [path for image_id, path in ordered if image_id <= 162770],
        "val": [path for image_id, path in ordered if 162770 < image_id <= 182637][:100],
        "test": [path for image_id, path in ordered if image_id > 182637][:100],
    }


def _split_afhq(paths: list[Path]) -> dict[str, list[Path]]:
    """Hold out the last 153 of the 5,153 training images."""
    return {"train": paths[:-153], "val": paths[-153:-100], "test": paths[-100:]}


DATASETS = {
    "celeba": PaperDataset(128, 1.0, 2, 40, _split_celeba),
    "afhq_cat": PaperDataset(256, 3.0, 4, 80, _split_afhq),
}
