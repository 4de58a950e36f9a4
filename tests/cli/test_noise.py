"""The forms of --noise, and their report."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

import firmflow
from firmflow.files import images
from firmflow.jobs import restore as restore_job
from tests.cli.files import read_first_plane, save_image
from tests.scenes import add_noise, load_cameraman_image, load_cat_image

NOISE_MAP = np.where(np.arange(48) < 24, 2.0, 12.0) * np.ones((48, 1))


@pytest.mark.parametrize(
    ("text", "noise"),
    [("auto", None), ("map.npy", NOISE_MAP), ("photons:2,1.5,10", firmflow.Photons(2, 1.5, 10))],
)
def test_restore_matches_library(run_cli, text, noise):
    np.save("map.npy", NOISE_MAP)
    np.save("y.npy", y := add_noise(load_cameraman_image(48), NOISE_MAP))
    run_cli("restore", "y.npy", "--noise", text)
    np.testing.assert_allclose(np.load("y.restored.npy"), firmflow.restore(y, noise=noise).mean, atol=1e-3)


@pytest.mark.parametrize(
    ("text", "variances"), [("map.npy", (4, 144)), ("photons:2,3,10", (2 * 20 + 9, 2 * 490 + 9))]
)
def test_degrade_adds_specified_variance(run_cli, text, variances):
    np.save("map.npy", NOISE_MAP)
    np.save("x.npy", x := np.where(NOISE_MAP < 5, 30.0, 500.0))
    run_cli("degrade", "x.npy", "--noise", text, "-o", "y.npy")
    assert [half.var() for half in np.hsplit(np.load("y.npy") - x, 2)] == pytest.approx(variances, rel=0.15)


def test_map_applies_to_kspace(run_cli):
    np.save("map.npy", NOISE_MAP)
    np.save("x.npy", load_cameraman_image(48))
    options = "--kspace", save_image("mask.png", np.full((48, 48), 255)), "--noise", "map.npy"
    run_cli("degrade", "x.npy", "-o", "k.npy", *options)
    assert json.loads(run_cli("restore", "k.npy", "--json", *options)[0])["noise"] == pytest.approx(74**0.5)


@pytest.mark.parametrize(("low_noise", "high_noise"), [("low.npy", "high.npy"), ("photons:0.1", "photons:5")])
def test_evaluate_scores_decrease_with_noise(run_cli, clean_directory, low_noise, high_noise):
    np.save("low.npy", NOISE_MAP[8:40, 8:40] / 2)
    np.save("high.npy", NOISE_MAP[8:40, 8:40] * 3)
    low, high = (
        json.loads(run_cli("evaluate", clean_directory, "--crop", "32", "--noise", noise, "--json")[0])[
            "psnr"
        ]
        for noise in (low_noise, high_noise)
    )
    assert low > high + 4


def test_train_receives_photons(run_cli, clean_directory):
    Path("recipe.toml").write_text("pixels = 1000\ncrop = 24\ncheck_batches = 1\n[model]\nwidths = [8]\n")
    command = "train", clean_directory, "-o", "run", "--config", "recipe.toml", "--steps", "1", "--noise"
    run_cli(*command, "photons:2")
    assert "Cannot resume" in run_cli(*command, "photons:3", status=2)[1]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("restore", "clean/a.png", "--noise", "3000"), "can only range from 0 to 255"),
        (("restore", "large.npy", "--noise", "1e60"), "too large"),
        (("restore", "clean/b.png", "--noise", "map.npy"), "must have y's shape"),
        (("restore", "clean/a.png", "--noise", "negative.npy"), "at least 0"),
        (("restore", "clean/a.png", "--noise", "absent.tif"), "Cannot read absent.tif"),
        (("restore", "clean/a.png", "--noise", "photons"), "photons:GAIN"),
        (("restore", "clean/a.png", "--noise", "photons:1,2,3,4"), "photons:GAIN"),
        (("restore", "clean/a.png", "--noise", "photons:0"), "gain > 0"),
        (("degrade", "clean/a.png", "-o", "y.png", "--noise", "auto"), "only for restore"),
        (("evaluate", "clean", "--noise", "auto"), "only for restore"),
        (("train", "clean", "-o", "run", "--noise", "map.npy"), "must be a level or photons"),
        (("train", "clean", "-o", "run", "--noise", "clean"), "cannot be a directory"),
    ],
)
def test_invalid_noise_is_rejected(run_cli, clean_directory, arguments, expected_text):
    np.save("map.npy", NOISE_MAP)
    np.save("negative.npy", -NOISE_MAP)
    np.save("large.npy", NOISE_MAP.astype("float32"))
    assert expected_text in run_cli(*arguments, status=2)[1]


def test_level_is_not_mistaken_for_directory_of_same_name(run_cli):
    Path("5").mkdir()
    assert (
        "noise 5" in run_cli("restore", save_image("y.png", load_cat_image(16)), "--noise", "5", "-o", "5")[1]
    )


@pytest.mark.parametrize("axes", ["YXS", "CYX", "ZCYX"])
def test_json_has_noise_of_each_channel(run_cli, axes):
    sigmas = np.array([300, 60, 8])
    scene = load_cameraman_image(96)
    y = add_noise(np.dstack([scene * 20, scene.T * 5, scene[::-1] / 2]) + 2000, sigmas).astype("uint16")
    if axes == "YXS":
        np.save(name := "y.npy", y)
    else:
        stack = np.moveaxis(y, -1, 0)
        stack = np.stack([stack] * 2) if "Z" in axes else stack
        tifffile.imwrite(name := "y.tif", stack, kind="imagej", metadata={"axes": axes})
    report = json.loads(run_cli("restore", name, "--json")[0])
    assert report["channel_noise"] == pytest.approx(sigmas, rel=0.35) and 8 < report["noise"] < 300


def test_file_properties_reach_library(run_cli, monkeypatch):
    received = {}

    def record_keywords(*arguments, **keywords):
        received.update(keywords)
        return firmflow.restore(*arguments, **keywords)

    monkeypatch.setattr(restore_job, "restore", record_keywords)
    run_cli("restore", save_image("y.jpg", load_cat_image(16), quality=40))
    assert received["compressed"] and received["rgb"]
    assert received["quantisation_step"] == images.read_image("y.jpg").quantisation_step > 10


@pytest.mark.parametrize("name", ["y.png", "y.jpg", "y.npy"])
def test_mask_alone_changes_no_other_pixel(run_cli, name):
    mask = np.pad(np.ones((8, 8), bool), 20)
    y = np.where(mask[..., None], (0, 255, 0), add_noise(load_cat_image(48), 10))
    np.save(name, y) if name == "y.npy" else save_image(name, y)
    options = "--missing", save_image("mask.png", 255 * mask)
    stdout, stderr = run_cli("restore", name, *options, "--samples", "1", "--steps", "2")
    assert "Warning" not in stderr
    y = read_first_plane(name)
    for restored in map(read_first_plane, stdout.split()):
        assert np.array_equal(restored[~mask], y[~mask]) and restored[mask][:, 1].mean() < 200
    denoised = read_first_plane(
        run_cli("restore", name, *options, "--noise", "auto", "--overwrite")[0].strip()
    )
    assert (denoised != y)[~mask].mean() > 0.5
