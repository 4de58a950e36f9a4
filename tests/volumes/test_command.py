"""`firmflow restore` on ImageJ, OME and plain stacks."""

import json

import numpy as np
import pytest
import tifffile

from firmflow import Blur, Optics, Stack, make_microscope_psf, restore
from tests.volumes.specimens import add_photon_noise, compute_gain, make_psf, simulate_volume

PSF = make_psf()
Y, TRUTH = simulate_volume(PSF, (8, 16, 20))


def write_imagej(path, array, axes="ZYX", voxel_size=(0.2, 0.1, 0.1)):
    spacing, height, width = voxel_size
    metadata = {"axes": axes, "spacing": spacing, "unit": "micron"}
    array = array.astype(np.float32) if array.dtype == float else array
    tifffile.imwrite(path, array, imagej=True, resolution=(1 / width, 1 / height), metadata=metadata)


def restore_file(run_cli, *options, name="y.tif"):
    """Return the floating-point output and the report."""
    report = json.loads(run_cli("restore", name, "--depth", "float", "--json", *options)[0])
    return tifffile.imread(report["output"]), report


def test_hyperstack_uses_each_channels_psf_and_keeps_its_axes(run_cli):
    psfs = np.stack([PSF, make_psf(1.2, 0.9)], 1).astype(np.float32)
    volumes = [
        [simulate_volume(psfs[:, c], Y.shape, 200 + 400 * c, t)[0] for c in range(2)] for t in range(2)
    ]
    write_imagej("y.tif", np.moveaxis(volumes, 1, 2), "TZCYX")
    write_imagej("psf.tif", psfs, "ZCYX")
    output, report = restore_file(run_cli, "--blur", "psf.tif", "--std", "std.tif")
    for time, channel in (0, 1), (1, 0):
        expected = restore(volumes[time][channel], Blur(psfs[:, channel]))
        np.testing.assert_allclose(output[time, :, channel], expected.mean, atol=0.01)
        np.testing.assert_allclose(tifffile.imread("std.tif")[time, :, channel], expected.std, atol=0.01)
    assert report["channel_noise"][1] > 1.3 * report["channel_noise"][0]
    with tifffile.TiffFile(report["output"]) as file:
        assert file.series[0].axes == "TZCYX" and file.imagej_metadata["spacing"] == 0.2


@pytest.mark.parametrize(
    ("text", "optics"),
    [
        ("widefield:1.1,460/600", [Optics(1.1, 460, 1.333), Optics(1.1, 600, 1.333)]),
        ("confocal:1.3,520,1.4,2", 2 * [Optics(1.3, 520, 1.4, 2)]),
    ],
)
def test_optics_use_voxel_size_of_ome_file(run_cli, monkeypatch, text, optics):
    monkeypatch.setattr("firmflow.operators.optics.MAX_PSF_RADII", (4, 6, 6))
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.1, "PhysicalSizeY": 0.12}
    metadata |= {"PhysicalSizeZ": 300, "PhysicalSizeZUnit": "nm"}
    tifffile.imwrite("y.ome.tif", np.stack([Y, Y]), metadata=metadata)
    output, report = restore_file(run_cli, "--blur", text, name="y.ome.tif")
    expected = restore(Y, Blur(make_microscope_psf(optics[1], (300, 120, 100)))).mean
    np.testing.assert_allclose(output[1], expected, atol=0.05)
    assert report["blur"] == text and np.array_equal(*output) == (optics[0] == optics[1])


def test_bead_image_with_other_voxel_size_is_calibrated(run_cli):
    write_imagej("y.tif", Y)
    bead = np.pad(make_psf(3.6, 2.4, 10), [(2, 10), (9, 3), (6, 6)])
    write_imagej("bead.tif", 100 + 3000 * bead / bead.max(), voxel_size=(0.1, 0.05, 0.05))
    output, report = restore_file(run_cli, "--blur", "bead.tif")
    assert compute_gain(output, restore(Y, Blur(PSF)).mean, TRUTH) > -0.2
    notices = " ".join(report["notices"])
    assert all(
        text in notices for text in ("background", "-4.0 planes, +3.0 rows", "voxel size is 0.5 times")
    )


def test_plain_stack_and_npy_psf_with_noise_map(run_cli):
    tifffile.imwrite("y.tif", Y)
    np.save("psf.npy", PSF)
    np.save("map.npy", std := np.linspace(5, 15, Y.size).reshape(Y.shape))
    output, _ = restore_file(run_cli, "--blur", "psf.npy", "--noise", "map.npy")
    np.testing.assert_allclose(output, restore(Y, Blur(PSF), noise=std).mean, atol=0.01)


def test_only_correlated_frames_are_denoised_together(run_cli):
    frames = add_photon_noise(np.tile(TRUTH[4] / 20, (6, 1, 1)))
    write_imagej("y.tif", frames, "TYX")
    output, report = restore_file(run_cli)
    np.testing.assert_allclose(output, restore(frames, Stack()).mean, atol=0.01)
    assert "neighbours" in report["notices"][0]
    assert not restore_file(run_cli, "--blur", "none", "--overwrite")[1]["notices"]
    write_imagej("unrelated.tif", (frames + 50 * np.arange(6)[:, None, None]).astype(np.uint16), "TYX")
    assert not restore_file(run_cli, name="unrelated.tif")[1]["notices"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("frames.tif --blur psf.tif", "no Z axis: its axes are TYX"),
        ("y.tif --blur frames.tif", "has the axes TYX"),
        ("y.tif --blur transposed.tif", "optical axis is axis 2"),
        ("y.tif --blur nanometres.tif", "2e+05 × 1e+05 × 1e+05 nm (Z, Y, X) in nanometres.tif"),
        ("uncalibrated.tif --blur widefield:1.4,520", "needs the voxel size"),
        ("nanometres.tif --blur widefield:1.4,520", "does not suit optics"),
        ("y.tif --blur confocal:1.4,460/520", "has 2 channels, but the stack has 1"),
        ("y.tif --blur widefield:1.4", "widefield:NA,NANOMETRES"),
        ("y.tif --blur widefield:1.4,520,1.5,1", "widefield:NA,NANOMETRES"),
        ("y.tif --blur psf.tif --scale 2", "cannot be combined"),
        ("y.tif --blur psf.tif --samples 2", "no samples"),
    ],
)
def test_invalid_input_names_its_cause(run_cli, tmp_path, arguments, message):
    write_imagej("y.tif", Y)
    write_imagej("frames.tif", Y, "TYX")
    write_imagej("psf.tif", PSF)
    write_imagej("transposed.tif", make_psf(3, 1.2).T)
    write_imagej("nanometres.tif", PSF, voxel_size=(200, 100, 100))
    tifffile.imwrite("uncalibrated.tif", Y)
    assert message in " ".join(run_cli("restore", *arguments.split(), status=2)[1].split())
    assert not list(tmp_path.glob("*.restored.*"))
