"""firmflow measure."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage import transform


@pytest.fixture
def stack(run_cli):
    """Write an image (T, Z, C, Y, X), its first plane, and 2-D labels 1 and 300. Return the image."""
    stack = np.random.default_rng(0).normal(500, 20, (2, 3, 2, 16, 20)).round().astype(np.uint16)
    labels = np.zeros((16, 20), np.uint16)
    labels[2:6, 2:6], labels[8:10, 5:15] = 1, 300
    tifffile.imwrite("stack.tif", stack, imagej=True, metadata={"axes": "TZCYX"})
    tifffile.imwrite("plane.tif", stack[0, 0, 0])
    tifffile.imwrite("labels.tif", labels)
    return stack


def read_rows(text):
    return list(csv.DictReader(text.splitlines()))


def test_table_is_printed_or_written(run_cli, stack):
    arguments = "measure", "plane.tif", "--labels", "labels.tif", "--noise", "20"
    text, _ = run_cli(*arguments)
    first, second = read_rows(text)
    assert list(first) == ["channel", "label", "area", "flux", "flux_std", "low", "high", "is_clipped"]
    assert float(first["flux"]) == pytest.approx(stack[0, 0, 0, 2:6, 2:6].sum())
    assert float(first["flux_std"]) == pytest.approx(80, rel=1e-3) and second["label"] == "300"
    assert run_cli(*arguments, "-o", "flux.csv")[0] == "flux.csv\n" and Path("flux.csv").read_text() == text
    assert "--overwrite" in run_cli(*arguments, "-o", "flux.csv", status=2)[1]
    assert ".csv" in run_cli(*arguments, "-o", "plane.tif", "--overwrite", status=2)[1]
    assert [json.loads(line)["area"] for line in run_cli(*arguments, "--json")[0].splitlines()] == [16, 20]


def test_labels_with_a_z_axis_are_3d_regions(run_cli, stack):
    labels = np.zeros((3, 16, 20), np.uint8)
    labels[1:, 4:9, 4:9] = 7
    tifffile.imwrite("volume-labels.tif", labels, imagej=True, metadata={"axes": "ZYX"})
    rows = read_rows(run_cli("measure", "stack.tif", "--labels", "volume-labels.tif", "--noise", "20")[0])
    assert [(row["time"], row["channel"], row["area"]) for row in rows] == [
        (time, channel, "50") for time in "01" for channel in "01"
    ]
    expected = stack[:, 1:, :, 4:9, 4:9].sum((1, 3, 4)).ravel()
    assert [float(row["flux"]) for row in rows] == pytest.approx(expected)
    assert float(rows[0]["flux_std"]) == pytest.approx(20 * 50**0.5, rel=1e-3)
    message = run_cli("measure", "plane.tif", "--labels", "volume-labels.tif", status=2)[1]
    assert "stack of 3 planes, but the image has one plane" in message


def test_plane_labels_apply_to_every_plane(run_cli, stack):
    rows = read_rows(run_cli("measure", "stack.tif", "--labels", "labels.tif", "--noise", "20")[0])
    assert [float(row["flux"]) for row in rows[::2]] == pytest.approx(
        stack[..., 2:6, 2:6].sum((3, 4)).ravel()
    )
    assert [row["z"] for row in rows[:12:4]] == ["0", "1", "2"]


def test_tomogram_is_measured(run_cli):
    labels = (np.hypot(*np.indices((24, 24)) - 12) < 8).astype(np.uint8)
    np.save("labels.npy", labels)
    np.save("sinogram.npy", transform.radon(2.0 * labels, np.arange(30) * 6.0))
    arguments = "sinogram.npy", "--labels", "labels.npy", "--angles", "30", "--noise", "0.1"
    (row,) = read_rows(run_cli("measure", *arguments)[0])
    assert float(row["flux"]) == pytest.approx(2 * labels.sum(), rel=0.03)


def test_colours_are_labels(run_cli, stack):
    colours = np.zeros((16, 20, 3), np.uint8)
    colours[:2, :2], colours[5, 5] = (255, 0, 0), (0, 1, 2)
    Image.fromarray(colours).save("colours.png")
    rows = read_rows(run_cli("measure", "plane.tif", "--labels", "colours.png")[0])
    assert [(int(row["label"]), row["area"]) for row in rows] == [(0x000102, "1"), (0xFF0000, "4")]


def test_unusable_labels_are_rejected(run_cli, stack):
    Image.fromarray(np.ones((16, 20), np.uint8)).save("lossy.jpg")
    Image.fromarray(np.ones((16, 19), np.uint8)).save("narrow.png")
    assert "lossy" in run_cli("measure", "plane.tif", "--labels", "lossy.jpg", status=2)[1]
    message = run_cli("measure", "plane.tif", "--labels", "narrow.png", status=2)[1]
    assert "narrow.png" in message and "16, 19)" in message and "(16, 20)" in message
