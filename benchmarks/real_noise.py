"""Denoising with default settings, on whole files that are read as the CLI reads them.

    cc15 polyu                         real camera noise, against the mean of many exposures
    fluorescence                       confocal frames, against the mean of many frames
    jpeg10 jpeg30                      Classic5, saved by Pillow at that JPEG quality
    jpeg95-SET                         clean images, saved by Pillow at quality 95
    lossless-SET                       clean images, saved as PNG; the PSNR is against the input
    cbsd68-stated cbsd68-estimated     white noise of σ = 25/255, with and without passing `noise`

SET is val (photos/val), classic5, or textures (scikit-image's grass, gravel and brick). Results are clipped
to the value range, and only those of CBSD68 are rounded to 8 bits. "Gain" is the result's PSNR minus the
input's, and "coverage" is that of the 90 % intervals. Tune on polyu and on the val rows only.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import isfinite
from pathlib import Path
from statistics import fmean

import numpy as np
import skimage.data
from PIL import Image

from benchmarks import figures
from benchmarks.compare import build_parser, parse_options
from benchmarks.table import Row, print_rows
from benchmarks.tasks import DATASETS, TASKS, list_files
from firmflow.evaluation.scorer import GroundTruth, restore_and_score
from firmflow.evaluation.summary import compute_mean_coverage
from firmflow.files.images import ImageFile, read_image
from firmflow.jobs.restore import get_file_options

CLEAN_DIRECTORIES = {"val": DATASETS["val"], "classic5": "classic5"}
CLEAN_DATASETS = [*CLEAN_DIRECTORIES, "textures"]
TEXTURE_NAMES = "grass", "gravel", "brick"


@dataclass(frozen=True, eq=False)
class FileCase:
    """A single-plane input file and its ground truth. `noise` is the σ to pass, or None to estimate it."""

    name: str
    image_file: ImageFile
    ground_truth: GroundTruth
    noise: float | None = None


def make_8_bit_ground_truth(image: np.ndarray) -> GroundTruth:
    return GroundTruth(truth=image.astype(np.float32), peak=255, clip_range=(0, 255))


def write_and_read(filename: str, write: Callable[[Path], object]) -> ImageFile:
    """Call `write` with a temporary path, and read that file with the CLI's reader."""
    with tempfile.TemporaryDirectory() as directory:
        write(path := Path(directory, filename))
        return read_image(path)


def load_noisy_pairs(data_directory: Path, subdirectory: str) -> Iterator[FileCase]:
    """Pair each NAME_real file with its NAME_mean file."""
    for path in list_files(data_directory / subdirectory, "*_real.*"):
        name = path.stem.removesuffix("_real")
        (truth,) = read_image(path.with_stem(f"{name}_mean")).planes
        yield FileCase(name, read_image(path), make_8_bit_ground_truth(truth))


def load_clean_images(data_directory: Path, dataset: str) -> Iterator[tuple[str, np.ndarray]]:
    if dataset == "textures":
        return ((name, getattr(skimage.data, name)()) for name in TEXTURE_NAMES)
    paths = list_files(data_directory / CLEAN_DIRECTORIES[dataset])
    return ((path.stem, read_image(path).planes.squeeze()) for path in paths)


def load_encoded_images(data_directory: Path, dataset: str, jpeg_quality: int | None) -> Iterator[FileCase]:
    """Save each clean image as a JPEG, or as a PNG if `jpeg_quality` is None."""
    filename, save_options = ("y.png", {}) if jpeg_quality is None else ("y.jpg", {"quality": jpeg_quality})
    for name, image in load_clean_images(data_directory, dataset):
        image_file = write_and_read(filename, partial(Image.fromarray(image).save, **save_options))
        yield FileCase(name, image_file, make_8_bit_ground_truth(image))


def load_white_noise_cases(data_directory: Path, pass_noise: bool) -> Iterator[FileCase]:
    """Save the measurements of the task "noise25" as .npy, which neither clips nor rounds them."""
    for case in TASKS["noise25"].load_cases(data_directory):
        image_file = write_and_read("y.npy", partial(np.save, arr=case.y))
        yield FileCase(case.name, image_file, case, case.noise if pass_noise else None)


LOADERS: dict[str, Callable[[Path], Iterator[FileCase]]] = {
    "cc15": partial(load_noisy_pairs, subdirectory="camera_noise/cc15"),
    "polyu": partial(load_noisy_pairs, subdirectory="camera_noise/polyu"),
    "fluorescence": partial(load_noisy_pairs, subdirectory="fluorescence"),
    "jpeg10": partial(load_encoded_images, dataset="classic5", jpeg_quality=10),
    "jpeg30": partial(load_encoded_images, dataset="classic5", jpeg_quality=30),
    **{
        f"{prefix}-{dataset}": partial(load_encoded_images, dataset=dataset, jpeg_quality=jpeg_quality)
        for prefix, jpeg_quality in {"jpeg95": 95, "lossless": None}.items()
        for dataset in CLEAN_DATASETS
    },
    "cbsd68-stated": partial(load_white_noise_cases, pass_noise=True),
    "cbsd68-estimated": partial(load_white_noise_cases, pass_noise=False),
}


def score_case(task: str, case: FileCase, options: argparse.Namespace) -> Row:
    """Return one image's row. It has no "input_psnr" or "gain" if the input equals the ground truth."""
    (y,), ground_truth = case.image_file.planes, case.ground_truth
    result, score = restore_and_score(
        y, None, ground_truth, noise=case.noise, model=options.model, **get_file_options(case.image_file)
    )
    if options.output_directory:
        images = [image / ground_truth.peak for image in (y, result.mean, ground_truth.truth)]
        figures.save_side_by_side(images, options.output_directory / task / f"{case.name}.png")
    psnr, input_psnr = score.scalars["psnr"], ground_truth.compute_psnr(y.astype(np.float32))
    row = {"task": task, "image": case.name}
    if isfinite(input_psnr):
        row |= {"input_psnr": input_psnr, "gain": psnr - input_psnr}
    return row | {"psnr": psnr, "coverage": compute_mean_coverage([score])}


def summarise_rows(task: str, image_rows: Sequence[Row]) -> Row:
    """Return the means and the worst image: that of the lowest gain or, for lossless input, the lowest PSNR."""
    summary: Row = {"task": task, "images": len(image_rows)}
    for column in ("input_psnr", "gain", "psnr", "coverage"):
        values = [row.get(column) for row in image_rows]
        summary[column] = None if None in values else fmean(values)
    criterion = "psnr" if summary["gain"] is None else "gain"
    worst_row = min(image_rows, key=lambda row: row[criterion])
    return summary | {"worst_image": worst_row["image"], f"worst_{criterion}": worst_row[criterion]}


def run_task(task: str, options: argparse.Namespace) -> Row:
    cases = islice(LOADERS[task](options.data_directory), options.images)
    image_rows = [score_case(task, case, options) for case in cases]
    if options.per_image:
        print_rows(image_rows, options.json)
    return summarise_rows(task, image_rows)


def main() -> None:
    parser = build_parser(__doc__, list(LOADERS), exclude=["timed"])
    parser.add_argument("--per-image", action="store_true", help="also print a row for each image")
    parser.add_argument(
        "-o",
        "--output-directory",
        type=Path,
        metavar="DIRECTORY",
        help="write the input, result and ground truth side by side to DIRECTORY/TASK/IMAGE.png",
    )
    options = parse_options(parser)
    print_rows((run_task(task, options) for task in options.tasks), options.json)


if __name__ == "__main__":
    main()
