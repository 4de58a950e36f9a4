import math

import pytest
import torch

from firmflow.training.report import compute_mean_psnr
from firmflow.training.tasks.batch import TrainingBatch


def test_compute_mean_psnr_weights_errors_and_averages_batches():
    x_1 = torch.zeros(1, 1, 1, 2)
    weights = None, torch.tensor([1, 0.25])
    batches = [TrainingBatch(None, x_1, [], torch.ones(1), weight) for weight in weights]
    expected = (20 + 10 * math.log10(4 / (0.04 * 0.625))) / 2
    assert compute_mean_psnr(batches, [x_1 + 0.2] * 2) == pytest.approx(expected)
