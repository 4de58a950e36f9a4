"""The photographic cases of the benchmark of wrong operators."""

import numpy as np
import pytest
from PIL import Image

from benchmarks.wrong_operators import photographs
from benchmarks.wrong_operators.__main__ import summarise_kind
from benchmarks.wrong_operators.case import SCORED_MASK, CaseScore
from tests.scenes import load_cat_image, to_uint8


@pytest.mark.parametrize("kind", photographs.KINDS)
def test_case_is_seeded_and_registered_to_its_truth(tmp_path, kind):
    (directory := tmp_path / "photos" / "val").mkdir(parents=True)
    Image.fromarray(to_uint8(load_cat_image(176))).save(directory / "cat.png")
    (case,), (repeated,) = (photographs.generate_cases(tmp_path, kind) for _ in range(2))
    assert np.array_equal(case.y, repeated.y)
    mask = case.region_masks.get(SCORED_MASK)
    shifted = np.roll(case.trivial_answer, 2, 1)
    assert case.compute_psnr(case.trivial_answer, mask) > case.compute_psnr(shifted, mask)


@pytest.mark.parametrize(
    ("gain", "coverage", "expected"), [(-0.1, 0.8, True), (-0.3, 0.9, False), (1, 0.6, False)]
)
def test_targets_apply_to_the_worst_gain_and_the_mean_coverage(gain, coverage, expected):
    scores = [CaseScore(30, gain, coverage, ()), CaseScore(30, 5, 0.9, ())]
    assert summarise_kind("kind", scores)["meets_targets"] == expected
