"""The paper's protocol against its published parameters, the ablation's patches, and the two models."""

import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from skimage import data

import firmflow
from benchmarks.case import to_batch
from benchmarks.paper import scores
from benchmarks.paper.protocol import DATASETS, TASKS, WEIGHTS_DIRECTORY
from benchmarks.paper.variants import VARIANTS
from firmflow.evaluation import scorer
from firmflow.measurement import Measurement
from firmflow.models.checkpoint import Model
from firmflow.models.config import ModelConfig
from firmflow.operators.chain import combine_operators
from firmflow.training import objective
from firmflow.training.tasks.batch import TrainingBatch


@pytest.mark.parametrize(
    ("name", "image_size", "blur_std", "factor", "box_size"),
    [("celeba", 128, 1, 2, 40), ("afhq_cat", 256, 3, 4, 80)],
)
def test_tasks_match_published_parameters(name, image_size, blur_std, factor, box_size):
    x = np.random.default_rng(0).uniform(0, 255, (image_size, image_size, 3))
    cases = {task: DATASETS[name].make_case(task, "face", x) for task in TASKS}
    blurred = ndimage.gaussian_filter(x, (blur_std, blur_std, 0), mode="wrap", radius=30)
    assert DATASETS[name].image_size == image_size
    assert (cases["deblur"].y - blurred).std() == pytest.approx(0.05 * 127.5, rel=0.01)
    assert (cases["super-resolve"].y - x[::factor, ::factor]).std() == pytest.approx(0.05 * 127.5, rel=0.03)
    assert cases["random"].missing_mask.mean() == pytest.approx(0.7, abs=0.01)
    assert cases["box"].missing_mask.sum() == box_size**2


def test_afhq_split_holds_out_last_153_images():
    paths = [Path(f"{i:04}.jpg") for i in range(5153)]
    assert DATASETS["afhq_cat"].split_paths(paths) == {
        "train": paths[:5000],
        "val": paths[5000:5053],
        "test": paths[5053:],
    }


@pytest.mark.parametrize(("sample_std", "expected_ratio"), [(9, 1), (4.5, 0.25)])
def test_calibration_ratio_equals_sample_variance_over_true_variance(monkeypatch, sample_std, expected_ratio):
    rng = np.random.default_rng(0)
    cases = [
        DATASETS["celeba"].make_case("denoise", str(i), rng.normal(128, 9, (32, 32, 3))) for i in range(12)
    ]

    def restore_with_gaussian_samples(y, *_, **__):
        samples = rng.normal(128, sample_std, (2, *y.shape))
        return SimpleNamespace(mean=y, std=None, samples=samples, misfit=1, sample_misfit=[1, 1], steps=1)

    monkeypatch.setattr(scorer, "restore", restore_with_gaussian_samples)
    row = scores.score_samples(cases, None, 2)
    assert (
        row["calibration"] == pytest.approx(expected_ratio, rel=0.05) and 0 < row["calibration_error"] < 0.03
    )
    assert row["sample_psnr"] == pytest.approx(20 * math.log10(255 / math.hypot(9, sample_std)), abs=0.1)


@pytest.mark.parametrize("name", [name for name in VARIANTS if VARIANTS[name].apply_patch is not nullcontext])
def test_patch_changes_loss_only_inside_its_context(name):
    variant, generator = VARIANTS[name], torch.Generator().manual_seed(0)
    estimator = Model.from_config(ModelConfig(**variant.config | {"widths": (8, 8), "rounds": 2})).estimator
    for weight in estimator.parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    x, noise = torch.randn(2, 6, 3, 12, 12, generator=generator) / 5
    measurement = Measurement(x + noise, combine_operators(None).for_data(x), torch.full((6,), 0.2))

    def compute_loss():
        rngs = [np.random.default_rng(seed) for seed in range(6)]
        return objective.compute_loss(
            estimator, TrainingBatch(measurement, x, rngs, torch.ones(6), None)
        ).item()

    unpatched_loss = compute_loss()
    with variant.apply_patch():
        assert compute_loss() != pytest.approx(unpatched_loss, rel=1e-5)
    assert compute_loss() == unpatched_loss


@pytest.mark.parametrize("name", DATASETS)
def test_measurement_equals_operator_output_plus_published_noise(name):
    dataset = DATASETS[name]
    x = np.random.default_rng(0).uniform(0, 255, (dataset.image_size, dataset.image_size, 3))
    for task, sigma in zip(TASKS, (0.2, 0.05, 0.05, 0.01, 0.05), strict=True):
        case = dataset.make_case(task, "face", x)
        operator = combine_operators(case.operator).for_image(to_batch(x))
        noise = (to_batch(case.y) - operator.forward(to_batch(x)))[
            operator.apply_mask(torch.ones(1, *operator.data_shape)) > 0
        ]
        assert noise.std() * 2 / 255 == pytest.approx(sigma, rel=0.03)
    assert np.array_equal(case.missing_mask, case.missing_mask[::-1, ::-1])


def test_celeba_is_split_by_id_and_centre_cropped(tmp_path):
    for image_id in (9, 162770, 162771, 182637, 182638):
        Image.fromarray(np.pad(np.full((178, 178), 200, np.uint8), ((20, 20), (0, 0)))).save(
            tmp_path / f"7_{image_id}.jpg", quality=98
        )
    DATASETS["celeba"].prepare_images(tmp_path, tmp_path)
    assert [len(list((tmp_path / split).iterdir())) for split in ("train", "val", "test")] == [2, 2, 1]
    (case,) = DATASETS["celeba"].load_cases("denoise", tmp_path / "test", None)
    np.testing.assert_allclose(case.truth, np.full((128, 128, 3), 200), atol=4)


def test_degraded_psnr_rescales_downsampled_y_twice():
    white = np.full((128, 128, 3), 255.0)
    case = replace(DATASETS["celeba"].make_case("super-resolve", "face", white), y=np.zeros((64, 64, 3)))
    assert case.degraded_psnr == pytest.approx(20 * math.log10(2))


@pytest.mark.parametrize(
    ("name", "load_photograph", "crop_box", "task", "min_gain"),
    [
        ("celeba", data.astronaut, (130, 20, 320, 210), "box", 1),
        ("afhq_cat", data.chelsea, (90, 0, 390, 300), "super-resolve", 0.3),
    ],
)
def test_model_records_terms_and_outperforms_default_model_on_faces(
    name, load_photograph, crop_box, task, min_gain
):
    model = firmflow.load(path := WEIGHTS_DIRECTORY / f"{name}.safetensors")
    assert path.stat().st_size < 12e6 and "non-commercial" in model.record[-1]["terms"]
    face = (
        Image.fromarray(load_photograph())
        .crop(crop_box)
        .resize((DATASETS[name].image_size,) * 2, Image.BILINEAR)
    )
    case = DATASETS[name].make_case(task, "face", np.asarray(face, np.float32))
    specialised_psnr, default_psnr = (
        case.compute_psnr(case.run_firmflow(candidate).mean) for candidate in (model, None)
    )
    assert specialised_psnr > default_psnr + min_gain
