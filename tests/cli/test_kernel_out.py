import json

import numpy as np
import pytest
from skimage import data

from firmflow.files.kernel_writer import write_kernel
from firmflow.files.kernels import read_kernel
from firmflow.operators.kernels import make_gaussian_kernel
from tests.cli.files import list_files, read_all_files, read_first_plane, save_image
from tests.scenes import add_noise, apply_blur, compute_psnr, load_cameraman_image
from tests.shake import SHAKE_KERNEL, compute_similarity


def test_auto_blur_removes_shake_and_saves_kernel(run_cli):
    truth = data.camera()[60:260, 150:350].astype(float)
    save_image("shaken.png", y := add_noise(apply_blur(truth, SHAKE_KERNEL), 1.5))
    stdout, _ = run_cli("restore", "shaken.png", "--blur", "auto", "--kernel-out", "kernel.txt", "--json")
    report = json.loads(stdout)
    assert report["blur"].startswith("shake of ")
    assert compute_similarity(read_kernel(report["kernel"]), SHAKE_KERNEL) > 0.9
    restored = read_first_plane(report["output"])
    best_psnr = max(
        compute_psnr(np.roll(restored, np.subtract(shift, 2), (0, 1))[20:-20, 20:-20], truth[20:-20, 20:-20])
        for shift in np.ndindex(5, 5)
    )
    assert best_psnr > compute_psnr(y[20:-20, 20:-20], truth[20:-20, 20:-20]) + 5


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".npy", ".tif", ".png"])
@pytest.mark.parametrize(
    "kernel", [SHAKE_KERNEL, np.ones((1, 1)), np.full((5, 1), 0.2), np.full((7, 3), 1 / 21)]
)
def test_written_kernel_reads_back(tmp_path, suffix, kernel):
    write_kernel(path := tmp_path / f"kernel{suffix}", kernel)
    actual = read_kernel(path)
    np.testing.assert_allclose(actual / actual.sum(), kernel, atol=1e-5)


def test_batch_writes_kernel_for_each_input_and_resumes(run_cli):
    for name in "ab":
        save_image(f"in/{name}.png", load_cameraman_image(32))
    arguments = "restore", "in", "-o", "out/", "--blur", "gaussian:1", "--kernel-out", "kernel.png"
    run_cli(*arguments)
    actual = read_kernel("out/b.restored.kernel.png")
    np.testing.assert_allclose(actual / actual.sum(), make_gaussian_kernel(1), atol=1e-5)
    expected_files = read_all_files()
    run_cli(*arguments)
    assert read_all_files() == expected_files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kernel-out", "kernel.txt"], "requires --blur auto"),
        (["--blur", "auto", "--kernel-out", "kernel.jpg"], "suffix must be"),
        (["--blur", "auto", "--kernel-out", "a.png", "--overwrite"], "would replace the input"),
        (["--blur", "auto", "--kernel-out", "b.png", "-o", "b.png"], "same path"),
    ],
)
def test_invalid_kernel_out_is_rejected_before_any_write(run_cli, arguments, message):
    save_image("a.png", load_cameraman_image(32))
    assert message in " ".join(run_cli("restore", "a.png", *arguments, status=2)[1].split())
    assert list_files() == {"a.png"}
