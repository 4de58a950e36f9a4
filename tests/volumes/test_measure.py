"""Flux measurement in volumes."""

import csv
import pickle

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import firmflow

SIZE = 20, 28, 28


def make_psf():
    offsets = np.indices((11, 9, 9)) - np.reshape([5, 4, 4], (3, 1, 1, 1))
    psf = np.exp(-((offsets / np.reshape([1.5, 1.1, 1.1], (3, 1, 1, 1))) ** 2).sum(0) / 2)
    return psf / psf.sum()


def make_point_source():
    """Return a background of 100 with a source of flux 5000, its blurred image, and a ball around it."""
    x = np.full(SIZE, 100.0)
    x[10, 14, 14] += 5000
    labels = np.linalg.norm(np.indices(SIZE) - np.reshape([10, 14, 14], (3, 1, 1, 1)), axis=0) <= 4
    return x, ndimage.convolve(x, make_psf()), labels.astype(np.uint8)


def test_point_source_keeps_its_flux():
    _, signal, labels = make_point_source()
    noise = np.random.default_rng(0).normal(0, 20, SIZE)
    result = firmflow.restore(np.stack([signal + noise, signal - noise]), firmflow.Blur(make_psf()), noise=20)
    table = pickle.loads(pickle.dumps(result)).measure(labels)
    assert table.image.tolist() == [0, 1]
    assert np.mean(table.flux - 100 * table.area) == pytest.approx(5000, rel=0.05)
    with pytest.raises(firmflow.InputError, match=r"\(28, 28\).*\(20, 28, 28\)"):
        result.measure(labels[10])


def test_denoised_flux_is_the_sum_of_the_data():
    x, _, labels = make_point_source()
    y = np.random.default_rng(0).normal(x, 20)
    (row,) = firmflow.restore(y, firmflow.Stack(), noise=20).measure(labels)
    assert (row.flux, row.flux_std) == pytest.approx((y[labels > 0].sum(), 20 * labels.sum() ** 0.5))


def test_command_measures_each_channel(run_cli):
    _, signal, labels = make_point_source()
    stack = np.random.default_rng(0).normal(np.stack([signal, 3 * signal], 1), 1).astype(np.float32)
    tifffile.imwrite("stack.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    for name, volume in ("psf.tif", make_psf().astype(np.float32)), ("labels.tif", labels):
        tifffile.imwrite(name, volume, imagej=True, metadata={"axes": "ZYX"})
    text, _ = run_cli("measure", "stack.tif", "--labels", "labels.tif", "--blur", "psf.tif", "--noise", "1")
    rows = list(csv.DictReader(text.splitlines()))
    assert [(row["channel"], int(row["area"])) for row in rows] == [("0", labels.sum()), ("1", labels.sum())]
    fluxes = [
        float(row["flux"]) / factor - 100 * labels.sum() for row, factor in zip(rows, (1, 3), strict=True)
    ]
    assert fluxes == pytest.approx([5000, 5000], rel=0.05)
