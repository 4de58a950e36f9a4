"""The accuracy of estimating the noise and a parametric blur from y alone, and the PSNR that this costs.

Noise is in percent of the range. Blurred images have 1 % noise, unknown borders and a random size per image:
a Gaussian of std 1 to 3, a disc of radius 2 to 7, or linear motion of 5 to 25 pixels at any angle. A wrong
kernel is twice as wide, rotated by 30°, or another measured motion kernel. JPEG quality is 90. "Loss" is the
PSNR with the true parameter minus the PSNR with its estimate, in dB.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from scipy import signal

import firmflow
from benchmarks.case import make_rng
from benchmarks.compare import build_parser, parse_options
from benchmarks.table import Row, print_rows
from benchmarks.tasks import (
    DATASETS,
    MOTION_KERNELS,
    PhotographCase,
    Task,
    list_files,
    read_image,
    read_kernel,
    to_uint8,
)
from firmflow.blind.blur import estimate_parametric_blur, find_better_kernel
from firmflow.blind.blur_spec import BlurEstimate
from firmflow.evaluation.scorer import restore_and_score

type Scenes = dict[str, np.ndarray]
BLUR_SIZE_RANGES = {"gaussian": (1, 3), "disk": (2, 7), "motion": (5, 25)}


def compress_jpeg(y: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(to_uint8(y)).save(file, "JPEG", quality=90)
    return np.asarray(Image.open(file), np.float32) / 255


def drop_random_pixels(y: np.ndarray) -> np.ndarray:
    return np.where(make_rng("loss").random((*y.shape[:2], 1)) < 0.8, np.nan, y)


STORAGE_VARIANTS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], Sequence[int]]] = {
    "colour": (lambda y: y, (0, 2, 5, 10, 20)),
    "grey": (lambda y: y[..., 1], (0, 2, 5, 20)),
    "clipped": (lambda y: to_uint8(y) / 255, (5, 20)),
    "80 % missing": (drop_random_pixels, (2,)),
    "JPEG": (compress_jpeg, (2, 5, 10)),
}


def make_noisy_cases(scenes: Scenes, percent: float) -> list[PhotographCase]:
    return [Task(percent / 100).make_case(name, scene) for name, scene in scenes.items()]


def make_blurred_case(name: str, scene: np.ndarray, kernel: np.ndarray) -> PhotographCase:
    y = signal.fftconvolve(scene, kernel[..., None].astype(scene.dtype), "valid", axes=(0, 1))
    top, left = ((side - 1) // 2 for side in kernel.shape)
    truth = scene[top : top + y.shape[0], left : left + y.shape[1]]
    return replace(Task().make_case(name, y), truth=truth, kernel=kernel, border="unknown")


def sample_blur(shape: str, name: str) -> BlurEstimate:
    rng = make_rng(shape + name)
    return BlurEstimate(
        shape, (rng.uniform(*BLUR_SIZE_RANGES[shape]), rng.uniform(0, 180))[: 1 + (shape == "motion")]
    )


def make_wrong_blur(blur: BlurEstimate) -> BlurEstimate:
    size, *angle = blur.parameters
    return replace(blur, parameters=(size, angle[0] + 30) if angle else (2 * size,))


def measure_noise_accuracy(scenes: Scenes) -> list[Row]:
    rows = []
    for variant, (apply_storage, percents) in STORAGE_VARIANTS.items():
        for percent in percents:
            estimated = 100 * np.array(
                [firmflow.estimate_noise(apply_storage(case.y)) for case in make_noisy_cases(scenes, percent)]
            )
            percentiles = np.percentile(estimated, [0, 10, 50, 90, 100]).tolist()
            row = dict(zip(("min", "10th", "median", "90th", "max"), percentiles, strict=True))
            within_tolerance = (
                f"{(abs(estimated - percent) <= 0.05 * percent).sum()}/{len(estimated)}" if percent else None
            )
            rows.append({"image": variant, "noise_%": percent, **row, "within_5_%": within_tolerance})
    return rows


def measure_blur_accuracy(scenes: Scenes) -> list[Row]:
    rows: list[Row] = []
    for percent in (0, 1):
        sharp_count = sum(
            estimate_parametric_blur(case.y).shape == "none" for case in make_noisy_cases(scenes, percent)
        )
        rows.append({"blur": f"none, {percent} % noise", "correct_shape": f"{sharp_count}/{len(scenes)}"})
    for shape in BLUR_SIZE_RANGES:
        errors = []
        for name, scene in scenes.items():
            expected = sample_blur(shape, name)
            estimated = estimate_parametric_blur(make_blurred_case(name, scene, expected.kernel).y)
            errors.append(
                100 * abs(estimated.parameters[0] / expected.parameters[0] - 1)
                if estimated.shape == shape
                else np.inf
            )
        correct = f"{np.isfinite(errors).sum()}/{len(errors)}"
        rows.append(
            {"blur": shape, "correct_shape": correct, "median_size_error_%": float(np.median(errors))}
        )
    return rows


def count_kernel_warnings(scenes: Scenes, motion_kernels: Sequence[np.ndarray]) -> list[Row]:
    rows = []
    for shape in (*BLUR_SIZE_RANGES, "shake"):
        has_warning = []
        for index, (name, scene) in enumerate(scenes.items()):
            if shape == "shake":
                correct, incorrect = (motion_kernels[(index + step) % len(motion_kernels)] for step in (0, 1))
            else:
                correct, incorrect = (
                    sample_blur(shape, name).kernel,
                    make_wrong_blur(sample_blur(shape, name)).kernel,
                )
            y = make_blurred_case(name, scene, correct).y
            has_warning.append(
                [
                    find_better_kernel(*pair) is not None
                    for pair in ((y, correct), (compress_jpeg(y), correct), (y, incorrect))
                ]
            )
        counts = [f"{count}/{len(has_warning)}" for count in np.sum(has_warning, 0)]
        columns = "warnings_if_correct", "if_correct_in_JPEG", "if_wrong"
        rows.append({"kernel": shape, **dict(zip(columns, counts, strict=True))})
    return rows


def measure_psnr_losses(scenes: Scenes, model: Any) -> list[Row]:
    def score_psnr(case: PhotographCase, **options: Any) -> float:
        _, score = restore_and_score(case.y, case.operator, case, model=model, **options)
        return score.scalars["psnr"]

    def make_row(
        label: str,
        cases: Sequence[PhotographCase],
        score_blind: Callable[[PhotographCase], float],
        **known_options: Any,
    ) -> Row:
        scores = np.array(
            [(score_psnr(case, noise=case.noise, **known_options), score_blind(case)) for case in cases]
        )
        loss = scores[:, 0] - scores[:, 1]
        statistics = {
            "psnr_if_known": scores[:, 0].mean(),
            "mean_loss": loss.mean(),
            "median_loss": np.median(loss),
        }
        return {"estimated": label, **statistics, "worst_loss": loss.max()}

    def score_estimated_blur(case: PhotographCase) -> float:
        return score_psnr(replace(case, kernel=estimate_parametric_blur(case.y).kernel), noise=case.noise)

    rows = [
        make_row(f"noise, {percent} %", make_noisy_cases(scenes, percent), score_psnr)
        for percent in (2, 5, 10, 20)
    ]
    for percent in (2, 5, 10):
        compressed_cases = [
            replace(case, y=compress_jpeg(case.y)) for case in make_noisy_cases(scenes, percent)
        ]
        rows.append(
            make_row(
                f"noise in JPEG, {percent} %",
                compressed_cases,
                partial(score_psnr, compressed=True),
                compressed=True,
            )
        )
    for shape in BLUR_SIZE_RANGES:
        rows.append(
            make_row(
                shape,
                [
                    make_blurred_case(name, scene, sample_blur(shape, name).kernel)
                    for name, scene in scenes.items()
                ],
                score_estimated_blur,
            )
        )
    return rows


def main() -> None:
    parser = build_parser(__doc__, ["noise", "blur", "warning"])
    parser.add_argument("--set", choices=DATASETS, default="cbsd68", help="the photographs (default: cbsd68)")
    parser.add_argument(
        "--restore", type=int, default=0, metavar="N", help="measure the PSNR losses on the first N images"
    )
    options = parse_options(parser)
    scenes = {
        path.stem: read_image(path)
        for path in list_files(options.data_directory / DATASETS[options.set])[: options.images]
    }
    motion_kernels = [read_kernel(options.data_directory, name) for name in MOTION_KERNELS]
    tables = {
        "noise": measure_noise_accuracy,
        "blur": measure_blur_accuracy,
        "warning": partial(count_kernel_warnings, motion_kernels=motion_kernels),
    }
    for task in options.tasks:
        print_rows(tables[task](scenes), options.json)
        print(flush=True)
    if options.restore:
        print_rows(
            measure_psnr_losses(dict(list(scenes.items())[: options.restore]), options.model), options.json
        )


if __name__ == "__main__":
    main()
