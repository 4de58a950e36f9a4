"""firmflow degrade."""

from pathlib import Path

import numpy as np
import pytest

from tests.scenes import apply_blur, load_cameraman_image


def test_degrade_writes_valid_region_of_convolution(run_cli):
    kernel = np.arange(1.0, 21).reshape(4, 5)
    np.savetxt("k.txt", kernel)
    np.save("x.npy", load_cameraman_image(24))
    run_cli("degrade", "x.npy", "--blur", "k.txt", "-o", "y.npy")
    np.testing.assert_allclose(
        np.load("y.npy"), apply_blur(load_cameraman_image(24), kernel / kernel.sum())[1:-2, 2:-2], atol=1e-9
    )


@pytest.mark.parametrize("option", ["--blur", "--kspace"])
def test_degrade_rejects_auto(run_cli, option):
    np.save("x.npy", load_cameraman_image(24))
    _, stderr = run_cli("degrade", "x.npy", option, "auto", "-o", "y.npy", status=2)
    assert f"{option} auto is valid only for restore" in stderr and not Path("y.npy").exists()
