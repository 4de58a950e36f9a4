"""The real-noise benchmark, on a small generated data directory."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from benchmarks import real_noise


@pytest.fixture
def data_directory(tmp_path):
    truth = data.camera()[100:148, 200:248]
    noisy = (truth + np.random.default_rng(0).normal(0, 8, truth.shape)).clip(0, 255).astype(np.uint8)
    images = {
        "camera_noise/polyu/scene_real.jpg": noisy,
        "camera_noise/polyu/scene_mean.jpg": truth,
        "classic5/1.png": truth,
        "cbsd68/1.png": data.chelsea()[100:148, 200:248],
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    ("task", "is_compressed", "noise", "is_rounded"),
    [
        ("polyu", True, None, False),
        ("jpeg10", True, None, False),
        ("lossless-classic5", False, None, False),
        ("cbsd68-stated", False, 25 / 255, True),
        ("cbsd68-estimated", False, None, True),
    ],
)
def test_loader_follows_protocol(data_directory, task, is_compressed, noise, is_rounded):
    (case,) = real_noise.LOADERS[task](data_directory)
    assert real_noise.get_file_options(case.image_file)["compressed"] == is_compressed
    assert (case.noise, case.ground_truth.round_to_8_bits) == (noise, is_rounded)


def test_main_scores_files_and_writes_comparison(data_directory, monkeypatch, capsys):
    arguments = [data_directory, "--json", "--threads", torch.get_num_threads(), "-o", data_directory / "out"]
    arguments += ["--tasks", "polyu", "lossless-classic5"]
    monkeypatch.setattr(sys, "argv", ["real_noise", *map(str, arguments)])
    real_noise.main()

    noisy_row, lossless_row = map(json.loads, capsys.readouterr().out.splitlines())
    truth, y = (np.asarray(Image.open(path)) for path in sorted(data_directory.glob("camera_noise/polyu/*")))
    assert noisy_row["input_psnr"] == pytest.approx(peak_signal_noise_ratio(truth, y))
    assert noisy_row["gain"] == pytest.approx(noisy_row["psnr"] - noisy_row["input_psnr"])
    assert lossless_row["input_psnr"] is None and lossless_row["worst_psnr"] == lossless_row["psnr"]
    panels = np.hsplit(np.asarray(Image.open(data_directory / "out/polyu/scene.png")), 3)
    np.testing.assert_array_equal(panels[::2], [y, truth])
    assert peak_signal_noise_ratio(truth, panels[1]) == pytest.approx(noisy_row["psnr"], abs=0.05)


def test_worst_image_has_lowest_gain_or_lowest_lossless_psnr():
    lossless_rows = [{"image": "a", "psnr": 30}, {"image": "b", "psnr": 40}]
    lossy_rows = [lossless_rows[0] | {"gain": 3}, lossless_rows[1] | {"gain": -1}]
    lossless, lossy = (real_noise.summarise_rows("task", rows) for rows in (lossless_rows, lossy_rows))
    assert (lossless["worst_image"], lossless["worst_psnr"]) == ("a", 30)
    assert (lossy["worst_image"], lossy["worst_gain"], lossy["gain"]) == ("b", -1, 1)
