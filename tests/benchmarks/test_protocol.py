"""The benchmarks' measurements, protocols and baseline tuning, against exact answers."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from benchmarks.baselines import baseline
from benchmarks.captures import Capture
from benchmarks.case import BenchmarkCase, to_batch, to_image
from benchmarks.tasks import Task, convolve_periodic
from firmflow.operators.chain import combine_operators

IMAGE = np.random.default_rng(0).random((49, 50, 3), np.float32)
KERNEL = np.arange(20).reshape(4, 5) / 190
CONSTANT_CASE = BenchmarkCase(name="flat", truth=np.zeros((2, 2)), y=np.zeros((2, 2)), noise=0)


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(baseline, "CACHE_DIRECTORY", tmp_path)


def test_convolve_periodic_matches_scipy() -> None:
    expected = ndimage.convolve(IMAGE, KERNEL[..., None], mode="wrap")
    np.testing.assert_allclose(convolve_periodic(IMAGE, KERNEL), expected, atol=1e-6)


@pytest.mark.parametrize(
    "task", [Task(0), Task(0, factor=3), Task(0, missing_fraction=0.7), Task(0, hole_size=9)]
)
def test_case_operator_reproduces_y(task: Task) -> None:
    case = task.make_case("image", IMAGE, None if task.missing_fraction or task.hole_size else KERNEL)
    operator = combine_operators(case.operator).for_data(to_batch(case.y))
    np.testing.assert_allclose(to_image(operator.forward(to_batch(case.truth))), case.y, atol=1e-5)


def test_hole_task_scores_only_the_hole() -> None:
    case = Task(hole_size=9).make_case("image", np.ones_like(IMAGE))
    assert case.compute_psnr(np.where(case.missing_mask[..., None], 0.8, np.zeros(3))) == pytest.approx(
        20 * math.log10(5)
    )


def test_coverage_counts_real_and_imaginary_parts() -> None:
    coverage = CONSTANT_CASE.compute_coverage(np.array([[1.64, -1.65], [1.65j, 2 + 2j]]), np.ones((2, 2)))
    assert coverage["all"].get_fraction(0.9) == 0.5


def test_capture_is_scored_after_best_shift() -> None:
    truth = np.round(IMAGE[..., 0]) / 2.5
    capture = Capture(name="capture", truth=truth, y=truth, noise=None)
    assert capture.compute_psnr(np.roll(truth, (6, -5), (0, 1)) + 0.2) == pytest.approx(20 * math.log10(5))


def test_baseline_scores_are_cached_per_measurement() -> None:
    calls = []
    method = baseline.Baseline("baseline", lambda case: calls.append(case) or case.y + 0.1)
    other_case = replace(CONSTANT_CASE, y=CONSTANT_CASE.y + 0.9)
    assert method.compute_scores("task", [CONSTANT_CASE]) == pytest.approx([20])
    assert method.compute_scores("task", [other_case, CONSTANT_CASE]) == pytest.approx([0, 20])
    assert calls == [CONSTANT_CASE, other_case]


@pytest.mark.parametrize("exponent", [-7.5, -1, 0, 0.5, 9])
def test_tune_hyperparameter_finds_distant_optimum(exponent: float) -> None:
    method = baseline.Baseline(
        "baseline", lambda case, hyperparameter: case.y + 1 + abs(math.log2(hyperparameter) - exponent), 1
    )
    assert method.tune_hyperparameter("task", [CONSTANT_CASE]).hyperparameter == pytest.approx(2**exponent)
