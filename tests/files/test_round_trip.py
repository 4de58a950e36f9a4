"""Property test: a file that is read and written back is unchanged, as another library decodes it."""

import io
import struct
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from firmflow.files.images import WriteOptions, read_image, write_image

ALL_DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"]
# suffix: (dtypes, sample counts, decoder). No decoder uses the Python library that encodes its format, except
# for JPEG XL, which has only one.
FORMATS = {
    ".png": (["u1", "u2"], [1, 2, 3, 4], imagecodecs.spng_decode),
    ".tif": (ALL_DTYPES, [1, 2, 3, 4], imagecodecs.tiff_decode),
    ".ome.tif": (ALL_DTYPES, [1, 3, 4], imagecodecs.tiff_decode),
    ".npy": (ALL_DTYPES, [1, 2, 3, 4], lambda data: np.load(io.BytesIO(data))),
    ".webp": (["u1"], [3, 4], imagecodecs.webp_decode),
    ".jxl": (["u1", "u2"], [1, 2, 3, 4], imagecodecs.jpegxl_decode),
    ".jpg": (["u1"], [1, 3], imagecodecs.jpeg8_decode),
    ".avif": (["u1"], [1, 3, 4], imagecodecs.avif_decode),
}
LOSSY_SUFFIXES = (".jpg", ".avif")
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
METADATA = st.fixed_dictionaries(
    {},
    optional={
        "profile": st.just(PROFILE),
        "date": st.just("2024:05:17 09:30:00"),
        "dpi": st.integers(10, 2400),
        "author": st.text("aZé©<&漢", min_size=1, max_size=8),
    },
)


def write_source(path, pixels, metadata):
    sample_count = pixels.shape[-1]
    tifffile.imwrite(
        path,
        pixels[..., 0] if sample_count == 1 else pixels,
        photometric="rgb" if sample_count >= 3 else "minisblack",
        planarconfig="contig" if sample_count > 1 else None,
        extrasamples=None if sample_count % 2 else ["unassalpha"],
        iccprofile=metadata.get("profile"),
        datetime=metadata.get("date"),
        resolution=(metadata["dpi"],) * 2 if "dpi" in metadata else None,
        extratags=[(315, "s", 0, metadata["author"].encode(), True)] if "author" in metadata else [],
    )


def read_metadata(data, suffix):
    """Return the keys of `METADATA` that the format supports, as Pillow parses them."""
    if suffix.endswith(".tif"):
        tags, file = ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        metadata = {
            "profile": tags.get(Tag.InterColorProfile),
            "date": tags.get(Tag.DateTime),
            "xmp": tags.get(Tag.XMLPacket),
        }
        return metadata | ({"dpi": float(tags[Tag.XResolution])} if suffix == ".tif" else {})
    if suffix == ".jxl":
        boxes, offset, exif = {}, 0, Image.Exif()
        while offset < len(data):
            size, box_type = struct.unpack_from(">I4s", data, offset)
            boxes[box_type], offset = data[offset + 8 : offset + size], offset + size
        exif.load(boxes.get(b"Exif", b"")[4:])
        fields = {"icc_profile": imagecodecs.jpegxl_info(data)["iccprofile"], "xmp": boxes.get(b"xml ")}
    else:
        with Image.open(io.BytesIO(data)) as image:
            exif, fields = image.getexif(), image.info
    metadata = {
        "profile": fields.get("icc_profile"),
        "date": exif.get_ifd(IFD.Exif).get(Tag.DateTimeOriginal),
        "xmp": fields.get("xmp"),
    }
    return metadata | ({"dpi": fields.get("dpi", [0])[0]} if suffix in (".png", ".jpg") else {})


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(FORMATS)), st.integers(0, 2**32), METADATA, st.booleans(), st.data())
def test_round_trip_preserves_pixels_and_metadata(suffix, seed, metadata, dither, data):
    dtypes, sample_counts, decode = FORMATS[suffix]
    dtype, sample_count = (
        np.dtype(data.draw(st.sampled_from(dtypes))),
        data.draw(st.sampled_from(sample_counts)),
    )
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(2, 20, 2), sample_count)
    if dtype.kind == "f":
        pixels = rng.normal(0, 1e4, shape).astype(dtype)
    else:
        pixels = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if sample_count < 3:
        metadata = {name: value for name, value in metadata.items() if name != "profile"}
    options = WriteOptions(quality=100 if suffix in LOSSY_SUFFIXES else None, dither=dither)

    with tempfile.TemporaryDirectory() as directory:
        write_source(source := Path(directory, "in.tif"), pixels, metadata)
        image = read_image(source)
        write_image(
            path := Path(directory, f"out{suffix}"), image.planes.astype(float), image, options=options
        )
        encoded = path.read_bytes()

    # spng does not decode grey with alpha.
    decoded = (imagecodecs.png_decode if (suffix, sample_count) == (".png", 2) else decode)(encoded).reshape(
        shape
    )
    if suffix in LOSSY_SUFFIXES:
        assert_allclose(decoded.astype(int), pixels, atol=4, rtol=0)
    else:
        assert_array_equal(decoded, pixels, strict=True)
    if suffix != ".npy":
        actual = read_metadata(encoded, suffix)
        actual["author"] = actual["xmp"] and ElementTree.fromstring(actual["xmp"]).findtext(
            ".//{*}creator//{*}li"
        )
        if "dpi" in actual:
            actual["dpi"] = round(actual["dpi"])
        for name in metadata.keys() & actual.keys():
            assert actual[name] == metadata[name]
