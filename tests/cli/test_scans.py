"""Raw CT projections and the CT options."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

from firmflow.jobs.inputs import read_input
from firmflow.jobs.parsing import parse_measurement_options
from tests.ct_scans import ANGLES, SIDE, make_phantom, make_sinogram
from tests.scenes import compute_psnr

_rng = np.random.default_rng(0)
# (slices, detectors, views), with the axis at detector 34.
LINE_INTEGRALS = np.roll([make_sinogram() / 10, make_sinogram(seed=1) / 20], 2, 1)
OPEN_BEAM, DARK_LEVEL = _rng.uniform(2e4, 4e4, (2, SIDE)), _rng.uniform(500, 1500, (2, SIDE))
PROJECTIONS = (DARK_LEVEL + OPEN_BEAM * np.exp(-np.moveaxis(LINE_INTEGRALS, 2, 0))).round().astype(np.uint16)
FLATS = (
    (DARK_LEVEL + OPEN_BEAM + np.array([-900, 0, 900, 300, -300])[:, None, None]).round().astype(np.uint16)
)
DARKS = np.stack([DARK_LEVEL - 20, DARK_LEVEL + 20]).round().astype(np.uint16)


def write_data_exchange(**datasets):
    with h5py.File("scan.h5", "w") as file:
        for name, values in datasets.items():
            file[f"exchange/{name}"] = values


def test_data_exchange_file_is_reconstructed_without_options(run_cli):
    write_data_exchange(data=PROJECTIONS, data_white=FLATS, data_dark=DARKS, theta=np.deg2rad(ANGLES))
    report = json.loads(run_cli("restore", "scan.h5", "--json")[0])
    first, second = tifffile.imread("scan.restored.tif")
    assert (
        compute_psnr(10 * first, make_phantom(), 1) > 32 and compute_psnr(20 * second, make_phantom(), 1) > 32
    )
    assert "radians" in report["notices"][0] and "detector 34.0" in report["notices"][1]


@pytest.mark.parametrize(
    ("select", "select_frames"),
    [
        (lambda stack: stack, None),
        (lambda stack: stack[:, 0], None),
        (lambda stack: stack[:, 0].T, None),
        (lambda stack: stack[:, 0].T, lambda stack: stack[:, 0].mean(0)),
        (lambda stack: stack, lambda stack: stack.mean(0)),
    ],
    ids=["projections", "(views, detectors)", "(detectors, views)", "one row of frames", "one frame"],
)
def test_flat_and_dark_frames_give_line_integrals(tmp_path, select, select_frames):
    np.save(source := tmp_path / "y.npy", select(PROJECTIONS))
    np.save(flat := tmp_path / "flat.npy", (select_frames or select)(FLATS))
    np.save(dark := tmp_path / "dark.npy", (select_frames or select)(DARKS))
    sinograms = read_input(source, parse_measurement_options(angles="40", flat=str(flat), dark=str(dark)))[
        0
    ].planes
    np.testing.assert_allclose(sinograms[..., 0], LINE_INTEGRALS[: len(sinograms)], atol=1e-3)
    assert len(sinograms) == select(PROJECTIONS).ndim - 1


def test_centre_option_replaces_the_fit(run_cli):
    np.save("y.npy", LINE_INTEGRALS[0])
    assert (
        json.loads(run_cli("restore", "y.npy", "--angles", 40, "--centre", 34, "--json")[0])["notices"] == []
    )
    assert compute_psnr(10 * np.load("y.restored.npy"), make_phantom(), 1) > 32


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("y.npy --flat flat.npy", "--flat applies to a CT scan"),
        ("y.npy --angles 41", "41 angles"),
        ("y.npy --angles 40 --centre 64", "from 0 to 63"),
        ("y.npy --angles 40 --centre nan", "centre must be"),
        ("y.npy --angles 40 --flat narrow.npy", "--flat has shape (5, 2, 60)"),
        ("y.npy --angles 40 --flat dark.npy --dark flat.npy", "not brighter"),
        ("y.npy --angles 40 --flat flat.npy -o flat.npy --overwrite", "would replace the input"),
        ("scan.h5", "no dataset /exchange/data"),
        ("corrupt.h5", "corrupt"),
    ],
)
def test_invalid_scan_names_the_cause(run_cli, arguments, cause):
    for name, values in {"y": PROJECTIONS, "flat": FLATS, "dark": DARKS, "narrow": FLATS[..., :60]}.items():
        np.save(f"{name}.npy", values)
    write_data_exchange(theta=ANGLES)
    Path("corrupt.h5").write_text("text")
    assert cause in " ".join(run_cli("restore", *arguments.split(), status=2)[1].split())
