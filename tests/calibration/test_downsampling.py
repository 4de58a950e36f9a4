"""The choice of the filter behind a downsampled image."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from skimage import data

from firmflow import Blur, Downsample, InputError, Missing, restore
from firmflow.blind.filter_classifier import FilterClassifier
from firmflow.calibration.downsampling import choose_downsampling_filter
from firmflow.calibration.problem import Problem
from firmflow.operators.chain import combine_operators
from firmflow.training.filter_classifier import train_filter_classifier
from tests.cli.files import read_first_plane, save_image
from tests.scenes import compute_psnr, load_cameraman_image, sample_normal, to_uint8

TRUTH = np.asarray(Image.fromarray(data.astronaut()).resize((256, 256), Image.Resampling.LANCZOS))[
    16:144, 48:176
]


def resize_image(image, side, name):
    return np.array(Image.fromarray(image).resize((side, side), Image.Resampling[name.upper()]))


def calibrate_image(y, operator):
    return choose_downsampling_filter(
        Problem(torch.from_numpy(y).movedim(-1, 0)[None], combine_operators(operator))
    )


@pytest.mark.parametrize(
    ("name", "factor"), [("nearest", 2), ("slicing", 2), ("box", 2), ("lanczos", 2), ("nearest", 4)]
)
def test_upscaling_is_better_than_bicubic_for_any_filter(name, factor):
    y = TRUTH[::factor, ::factor] if name == "slicing" else resize_image(TRUTH, 128 // factor, name)
    result, truth = restore(y, Downsample(factor)), TRUTH.astype(float)
    assert compute_psnr(result.mean, truth) > compute_psnr(resize_image(y, 128, "bicubic"), truth) + 0.2
    assert np.mean(np.abs(result.mean - truth) < 1.645 * result.std) > 0.8
    assert any("without antialiasing" in notice for notice in result.notices) == (
        name in ("nearest", "slicing")
    )


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_bicubic_downsampling_keeps_its_filter(factor):
    for image in data.astronaut(), data.coffee(), data.chelsea():
        y = resize_image(image[: 72 * factor, 100 : 100 + 72 * factor], 72, "bicubic")
        assert calibrate_image(y, Downsample(factor)).notices == ()


@pytest.mark.parametrize("std", [1, 1.5, 3])
def test_blurred_image_keeps_the_bicubic_filter(std):
    y = to_uint8(ndimage.gaussian_filter(TRUTH.astype(float), (std, std, 0)))
    assert calibrate_image(y, Downsample(2)).notices == ()


def test_only_an_unspecified_filter_is_replaced():
    y, mask = resize_image(TRUTH, 64, "nearest"), np.pad(np.ones((8, 8)), 28)
    corrected = calibrate_image(y, [Downsample(2, border="periodic"), Missing(mask)])
    assert len(corrected.notices) == 1
    assert corrected.operator.convolution.periodic
    assert corrected.operator.missing_mask.sum() == 64
    for operator in Downsample(2, "bicubic"), Downsample(2, [[1]]), [Blur(np.ones((3, 3))), Downsample(2)]:
        assert calibrate_image(y, operator).notices == ()


@pytest.mark.parametrize("y", [np.zeros((40, 40, 3)), TRUTH[:6:2, ::2].copy()], ids=["constant", "thin"])
def test_image_without_evidence_keeps_the_bicubic_filter(y):
    assert calibrate_image(y, Downsample(2)).notices == ()


@pytest.mark.parametrize("factor", [2, 3, 4])
@pytest.mark.parametrize("name", ["box", "nearest"])
def test_named_filter_equals_pillow(name, factor):
    x = sample_normal(1, 1, 24, 24)
    y = Downsample(factor, name, "periodic").for_image(x).forward(x)
    np.testing.assert_allclose(y[0, 0], resize_image(x[0, 0].numpy(), 24 // factor, name), atol=1e-5)


def test_unknown_filter_name_is_rejected():
    with pytest.raises(InputError, match="cubic'"):
        Downsample(2, "cubic")


def test_command_accepts_a_filter_name(run_cli):
    save_image("y.png", resize_image(TRUTH, 64, "nearest"))
    run_cli("restore", "y.png", "--scale", 2, "--filter", "nearest")
    bicubic, truth = resize_image(read_first_plane("y.png"), 128, "bicubic"), TRUTH.astype(float)
    assert compute_psnr(read_first_plane("y.restored.png"), truth) > compute_psnr(bicubic, truth) + 3
    assert "requires --scale" in run_cli("restore", "y.png", "--filter", "box", status=2)[1]


def test_training_is_reproducible(tmp_path):
    Image.fromarray(to_uint8(load_cameraman_image(200))).save(tmp_path / "a.png")
    first, second, untrained = (train_filter_classifier(tmp_path, count).state_dict() for count in (1, 1, 0))
    assert first.keys() == FilterClassifier().state_dict().keys()
    assert all(first[name].equal(second[name]) and not first[name].equal(untrained[name]) for name in first)
