import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image

from firmflow.errors import InputError
from firmflow.files.masks import read_mask

EXPECTED_MASK = np.array([[1, 1, 0], [0, 1, 0]], bool)


@pytest.mark.parametrize(
    ("foreground", "background"),
    [
        (1, 0),
        (255, 0),
        ([[255, 1, 0], [0, 100, 0]], 0),
        ([[255, 128, 0], [0, 200, 0]], 127),
        ([0, 0, 255], [0, 0, 0]),
        ([255, 255, 255, 255], [0, 0, 0, 255]),
        ([0, 0, 0, 200], [255, 255, 255, 0]),
    ],
    ids=["0/1", "0/255", "antialiased", "grey background", "blue", "opaque", "black on a transparent layer"],
)
def test_lossless_mask_marks_non_zero_pixels(tmp_path, foreground, background):
    pixels = np.where(
        EXPECTED_MASK[..., None] if np.ndim(foreground) == 1 else EXPECTED_MASK, foreground, background
    )
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "mask.png")
    assert_array_equal(read_mask(tmp_path / "mask.png"), EXPECTED_MASK, strict=True)


@pytest.mark.parametrize(
    "mask", [EXPECTED_MASK, EXPECTED_MASK * 0.3, EXPECTED_MASK * 0, EXPECTED_MASK * 0 + 1]
)
def test_mask_is_read_from_array(tmp_path, mask):
    np.save(tmp_path / "mask.npy", mask)
    assert_array_equal(read_mask(tmp_path / "mask.npy"), mask > 0)


def test_lossy_mask_excludes_compression_errors(tmp_path):
    expected = np.pad(np.ones((11, 7), bool), 10)
    Image.fromarray(expected * np.uint8(255)).save(tmp_path / "mask.jpg")
    assert np.asarray(Image.open(tmp_path / "mask.jpg"))[~expected].any()
    assert_array_equal(read_mask(tmp_path / "mask.jpg"), expected)


def test_mask_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(EXPECTED_MASK).save(tmp_path / "mask.png", exif=exif)
    assert_array_equal(read_mask(tmp_path / "mask.png"), np.rot90(EXPECTED_MASK, -1))


@pytest.mark.parametrize(
    ("mask", "cause"), [(EXPECTED_MASK * np.nan, "NaN"), (np.ones((2, 8, 8)), "2 planes")]
)
def test_invalid_mask_is_rejected(tmp_path, mask, cause):
    np.save(tmp_path / "mask.npy", mask)
    with pytest.raises(InputError, match=cause):
        read_mask(tmp_path / "mask.npy")
