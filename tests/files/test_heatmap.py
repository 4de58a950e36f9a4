import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw

from firmflow.errors import InputError
from firmflow.files.heatmap import check_std_writable, render_heatmap, write_std
from firmflow.files.image_file import ImageFile

RAMP = np.tile(np.linspace(0, 10.2, 500, dtype=np.float32), (40, 1))


@pytest.mark.parametrize("unit", [1e-6, 1, 2000])
def test_tick_labels_match_colour_bar(monkeypatch, unit):
    labels = []
    monkeypatch.setattr(
        ImageDraw.ImageDraw, "text", lambda _, xy, text, *a, **k: labels.append((xy[0], text))
    )
    canvas = np.array(render_heatmap(RAMP * unit)).astype(int)
    assert len(labels[:-1]) >= 3
    for x, text in labels[:-1]:
        column = np.abs(RAMP[0] * unit - float(text)).argmin()
        assert np.abs(canvas[60, x] - canvas[0, column]).max() <= 5


def test_outliers_and_nan_do_not_change_range():
    std = RAMP.copy()
    std[30, :2] = 1e6, np.nan
    lightness = np.array(render_heatmap(std).convert("L"))[0].astype(int)
    assert lightness[-1] > 230 and (np.diff(lightness[::10]) > 0).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 64), (301, 3), (20, 20000)])
@pytest.mark.parametrize("value", [0, 3])
def test_heatmap_size_is_bounded(shape, value):
    canvas = render_heatmap(np.full(shape, value, np.float32))
    assert 300 < canvas.width <= 2048 and canvas.height < 1000


def test_std_is_written_as_floats_or_heatmap(tmp_path):
    source_image = ImageFile.from_array(np.zeros((40, 500, 2), np.uint8))
    write_std(tmp_path / "std.npy", RAMP[None, ..., None], source_image)
    assert_array_equal(np.load(tmp_path / "std.npy"), RAMP, strict=True)
    write_std(tmp_path / "std.png", RAMP[None, ..., None] * np.sqrt([0, 1, 2]), None)
    with Image.open(tmp_path / "std.png") as image:
        assert np.abs(np.array(image, int) - render_heatmap(RAMP)).max() <= 4


@pytest.mark.parametrize(("name", "cause"), [("std.jpg", "error bars go to"), ("std.png", "2 planes")])
def test_unsupported_std_output_is_rejected(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        check_std_writable(tmp_path / name, ImageFile.from_array(np.zeros((2, 4, 4)), "QYX"))
