"""`verify`, its plots, and the sliced Wasserstein distance."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import wasserstein_distance

from firmflow import verification
from firmflow.verification.wasserstein import compute_sliced_wasserstein


@pytest.fixture(scope="module")
def checks():
    rng_state = torch.get_rng_state()
    with torch.inference_mode():
        checks = verification.verify()
    assert torch.equal(torch.get_rng_state(), rng_state)
    return checks


def test_all_checks_pass(checks):
    assert len({check.name for check in checks}) == 13
    assert [check for check in checks if not check.passed] == []


def test_check_fails_on_nan_error(checks):
    assert not replace(checks[0], error=float("nan")).passed


@pytest.mark.filterwarnings("error:Glyph")
def test_save_plots_writes_one_plot_per_check(checks, tmp_path):
    paths = verification.save_plots(checks, tmp_path / "new")
    assert len(paths) == len(checks)
    assert sorted((tmp_path / "new").iterdir()) == paths
    for path in paths:
        # Axes and text are grey, so coloured pixels show that data were plotted.
        pixels = np.asarray(Image.open(path).convert("RGB"))
        assert (pixels[..., 0] != pixels[..., 2]).sum() > 500


def test_sliced_wasserstein_matches_scipy():
    rng = np.random.default_rng(0)
    samples, reference, directions = rng.normal(size=(20, 3)), rng.random((60, 3)), rng.normal(size=(4, 3))
    expected = [wasserstein_distance(samples @ d, reference @ d) / np.linalg.norm(d) for d in directions]
    actual = compute_sliced_wasserstein(*map(torch.from_numpy, (samples, reference, directions)))
    assert actual == pytest.approx(np.mean(expected), rel=1e-12)
