import sys

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from firmflow.errors import InputError
from firmflow.files.images import read_image, write_image

STORED_PIXELS = np.arange(48, dtype=np.uint16).reshape(2, 4, 6) * 80


def make_dataset(**attributes):
    result = Dataset()
    result.update(attributes)
    return result


def write_and_read_dicom(path, stored, photometric="MONOCHROME2", **attributes):
    scan = make_dataset(SOPClassUID="1.2.840.10008.5.1.4.1.1.2", PatientName="Private", **attributes)
    scan.set_pixel_data(stored, photometric, 12)
    scan.save_as(path, enforce_file_format=True)
    return read_image(path)


def test_dicom_applies_rescale_preserves_spacing_and_drops_patient_name(tmp_path):
    image = write_and_read_dicom(
        tmp_path / "IM1", STORED_PIXELS[0], RescaleSlope=2, RescaleIntercept=-1024, PixelSpacing=[0.5, 2]
    )
    write_image(target := tmp_path / f"out{image.suffix}", image.planes, image)
    assert_array_equal(
        read_image(target).planes[0, ..., 0], np.float32(2.0 * STORED_PIXELS[0] - 1024), strict=True
    )
    assert read_image(target).metadata.dpi == pytest.approx((25.4 / 2, 25.4 / 0.5))
    assert b"Private" not in target.read_bytes()


def test_dicom_frames_are_planes(tmp_path):
    image = write_and_read_dicom(tmp_path / "in.dcm", STORED_PIXELS)
    assert_array_equal(image.planes[..., 0], STORED_PIXELS, strict=True)
    assert image.bit_depth == 12


def test_enhanced_dicom_rescales_each_frame(tmp_path):
    transformations = [make_dataset(RescaleSlope=slope, RescaleIntercept=0) for slope in (1, 3)]
    groups = [
        make_dataset(PixelValueTransformationSequence=[transformation]) for transformation in transformations
    ]
    image = write_and_read_dicom(tmp_path / "in.dcm", STORED_PIXELS, PerFrameFunctionalGroupsSequence=groups)
    assert_array_equal(image.planes[..., 0], [STORED_PIXELS[0], 3 * STORED_PIXELS[1]])


def test_heic_orientation_is_applied_once(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    pixels, exif = np.zeros((64, 96, 3), np.uint8), Image.Exif()
    pixels[:32, :32] = 255
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.DateTime] = 6, "2024:05:17 09:30:00"
    heif.from_bytes("RGB", (96, 64), pixels.tobytes()).save(tmp_path / "in.heic", exif=exif.tobytes())
    image = read_image(tmp_path / "in.heic")
    write_image(tmp_path / "out.png", image.planes, image)
    result = read_image(tmp_path / "out.png")
    assert_array_equal(result.planes[0] > 127, np.rot90(pixels, -1) > 127)
    assert result.metadata.capture_date == "2024:05:17 09:30:00"


@pytest.mark.parametrize(
    ("module", "header", "extra"),
    [("pydicom", bytes(128) + b"DICM", "dicom"), ("pillow_heif", b"\0\0\0\x18ftypheic", "heic")],
    ids=["dicom", "heic"],
)
def test_missing_dependency_error_names_extra(tmp_path, monkeypatch, module, header, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "in").write_bytes(header)
    with pytest.raises(InputError, match=rf"pip install '.\[{extra}\]'"):
        read_image(tmp_path / "in")


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, 4095 - STORED_PIXELS[0]),
        ({"RescaleSlope": 2, "RescaleIntercept": 10}, 10 + 2 * (STORED_PIXELS[0].max() - STORED_PIXELS[0])),
    ],
)
def test_monochrome1_is_inverted(tmp_path, attributes, expected):
    image = write_and_read_dicom(tmp_path / "in.dcm", STORED_PIXELS[0], "MONOCHROME1", **attributes)
    assert_array_equal(image.planes[0, ..., 0], expected)


@pytest.mark.parametrize(
    ("syntax", "encode", "options", "is_lossy"),
    [
        (uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode, {"level": 80}, True),
        (uid.JPEG2000, imagecodecs.jpeg2k_encode, {"level": 30, "codecformat": "j2k"}, True),
        (uid.JPEG2000, imagecodecs.jpeg2k_encode, {"codecformat": "j2k"}, False),
    ],
)
def test_dicom_lossiness_is_read_from_bitstream(tmp_path, syntax, encode, options, is_lossy):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    scan = make_dataset(SOPClassUID=uid.CTImageStorage)
    scan.set_pixel_data(pixels, "MONOCHROME2", 8)
    scan.PixelData, scan.file_meta.TransferSyntaxUID = encapsulate([encode(pixels, **options)]), syntax
    scan.save_as(tmp_path / "in.dcm", enforce_file_format=True)
    image = read_image(tmp_path / "in.dcm")
    assert image.compressed == is_lossy != np.array_equal(image.planes[0, ..., 0], pixels)
