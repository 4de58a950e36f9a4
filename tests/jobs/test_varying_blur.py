import numpy as np
import pytest
from skimage import data

import firmflow
from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.files.image_file import ImageFile
from firmflow.jobs.options import MeasurementOptions, RestoreOptions
from firmflow.jobs.restore import restore_data
from firmflow.jobs.varying_blur import split_into_cells
from tests.scenes import add_noise, apply_blur, compute_psnr
from tests.shake import SHAKE_KERNEL

KERNELS = SHAKE_KERNEL, SHAKE_KERNEL.T
BLUR = ShakeEstimate(SHAKE_KERNEL, 1, (KERNELS, KERNELS[::-1]), row_edges=(150,), column_edges=(200,))


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("bounds", [np.s_[0:300, 0:400], np.s_[120:170, 190:400]])
def test_cells_blend_to_identity(bounds, scale):
    size = np.empty((300, 400))[bounds].shape
    expected = np.random.default_rng(0).random((scale * size[0], scale * size[1], 1))
    total = np.zeros_like(expected)
    for cell in split_into_cells(BLUR.crop_to_window(bounds), size):
        rows, columns = (slice(scale * span.start, scale * span.stop) for span in cell.bounds)
        cell.add_weighted(expected[rows, columns], total)
    np.testing.assert_allclose(total, expected, atol=1e-6)


def test_crop_inside_one_cell_has_only_its_kernel():
    (cell,) = split_into_cells(BLUR.crop_to_window(np.s_[0:80, 300:400]), (80, 100))
    assert cell.blur.kernel is KERNELS[1]


def test_restore_data_uses_each_cells_kernel():
    truth = data.camera()[100:180, 50:450].astype(float)
    y = add_noise(
        np.hstack([apply_blur(truth, KERNELS[0])[:, :200], apply_blur(truth, KERNELS[1])[:, 200:]]), 1
    )
    fractions = []
    result = restore_data(
        ImageFile.from_array(y.astype(np.float32), "YX"),
        MeasurementOptions(BLUR),
        RestoreOptions(firmflow.load()),
        fractions.append,
    )
    for columns in np.s_[20:150], np.s_[250:380]:
        restored_psnr, input_psnr = (
            compute_psnr(image[10:-10, columns], truth[10:-10, columns])
            for image in (result.mean[0, ..., 0], y)
        )
        assert restored_psnr > input_psnr + 5
    assert result.std.min() > 0
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
