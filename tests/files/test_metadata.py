import struct
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag
from PIL.IptcImagePlugin import getiptcinfo
from PIL.PngImagePlugin import PngInfo

from firmflow.files.images import WriteOptions, read_image, write_image

AUTHOR = "Zoë <Ng>"
NOTICE = "© 2024 Zoë"
SUFFIXES = [".png", ".jpg", ".webp", ".avif", ".tif"]
POSITION = {
    GPS.GPSLatitudeRef: "N",
    GPS.GPSLatitude: (51.0, 28.0, 30.0),
    GPS.GPSLongitudeRef: "W",
    GPS.GPSLongitude: (3.0, 1.0, 6.0),
}
IPTC_BLOCK = b"".join(
    struct.pack(">BBBH", 0x1C, 2, dataset, len(text.encode())) + text.encode()
    for dataset, text in [(80, AUTHOR), (116, NOTICE), (25, "keyword")]
)


def make_xmp(attributes="", elements=""):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:e="http://ns.adobe.com/exif/1.0/" '
        'xmlns:tiff="http://ns.adobe.com/tiff/1.0/" xmlns:dji="http://www.dji.com/drone-dji/1.0/" '
        f"{attributes}>{elements}</rdf:Description></rdf:RDF></x:xmpmeta>"
    ).encode()


def make_exif(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def make_png_text(fields):
    chunks = PngInfo()
    for keyword, text in fields.items():
        chunks.add_text(keyword, text, zip=True)
    return chunks


def make_iptc_segment():
    payload = b"Photoshop 3.0\0" + b"8BIM\4\4\0\0" + struct.pack(">I", len(IPTC_BLOCK)) + IPTC_BLOCK
    return b"\xff\xed" + struct.pack(">H", len(payload) + 2) + payload


def convert(tmp_path, source_suffix, save_options, suffix, **write_options):
    """Save a 12×8 image with Pillow's `save_options`, convert it to `suffix`, and return the output's path."""
    Image.new("RGB", (12, 8)).save(source := tmp_path / f"in{source_suffix}", **save_options)
    image = read_image(source)
    write_image(path := tmp_path / f"out{suffix}", image.planes, image, options=WriteOptions(**write_options))
    return path


CREDITS_XMP = make_xmp(
    elements="<dc:creator><rdf:Seq><rdf:li>Zoë &lt;Ng></rdf:li></rdf:Seq></dc:creator>"
    f"<dc:rights><rdf:Alt><rdf:li>{NOTICE}</rdf:li></rdf:Alt></dc:rights>"
)
CREDIT_SOURCES = {
    "PNG text": (".png", {"pnginfo": make_png_text({"Author": AUTHOR, "Copyright": NOTICE})}),
    "PNG raw profile": (
        ".png",
        {"pnginfo": make_png_text({"Raw profile type iptc": f"\niptc\n 9\n{IPTC_BLOCK.hex()}"})},
    ),
    "XMP": (".jpg", {"xmp": CREDITS_XMP}),
    "IPTC": (".jpg", {"extra": make_iptc_segment()}),
    "EXIF": (".jpg", {"exif": make_exif({Tag.Artist: AUTHOR.encode(), Tag.Copyright: NOTICE.encode()})}),
    "TIFF tags": (".tif", {"tiffinfo": {Tag.Artist: AUTHOR.encode(), Tag.Copyright: NOTICE.encode()}}),
    "TIFF XMP": (".tif", {"tiffinfo": {Tag.XMLPacket: CREDITS_XMP}}),
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("source", CREDIT_SOURCES)
def test_author_and_copyright_are_preserved(tmp_path, source, suffix):
    with Image.open(convert(tmp_path, *CREDIT_SOURCES[source], suffix)) as image:
        root = ElementTree.fromstring(image.info["xmp"])
        assert [item.text for item in root.iterfind(".//{*}li")] == [AUTHOR, NOTICE]
        if suffix == ".png":
            assert (image.text["Author"], image.text["Copyright"]) == (AUTHOR, NOTICE)
        if suffix == ".tif" or source == "EXIF":
            assert image.getexif()[Tag.Copyright].encode("latin-1").decode() == NOTICE


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_iptc_block_is_preserved(tmp_path, suffix):
    with Image.open(convert(tmp_path, *CREDIT_SOURCES["IPTC"], suffix)) as image:
        assert getiptcinfo(image)[2, 25] == b"keyword"


@pytest.mark.parametrize("keep_location", [False, True])
@pytest.mark.parametrize("suffix", [*SUFFIXES, ".jxl"])
@pytest.mark.parametrize("source_suffix", [".jpg", ".tif"])
def test_exif_position_is_dropped_unless_requested(tmp_path, source_suffix, suffix, keep_location):
    exif = make_exif({IFD.GPSInfo: POSITION, Tag.Model: "Camera"})
    path = convert(tmp_path, source_suffix, {"exif": exif}, suffix, keep_location=keep_location)
    assert read_image(tmp_path / f"in{source_suffix}").metadata.has_location
    assert read_image(path).metadata.has_location == keep_location
    assert (b"51,28.500000N" in path.read_bytes()) == keep_location
    if suffix not in (".tif", ".jxl"):
        with Image.open(path) as image:
            assert image.getexif().get_ifd(IFD.GPSInfo) == (POSITION if keep_location else {})
            assert source_suffix == ".tif" or image.getexif()[Tag.Model] == "Camera"


@pytest.mark.parametrize("keep_location", [False, True])
@pytest.mark.parametrize("suffix", [*SUFFIXES, ".jxl"])
def test_xmp_position_is_dropped_unless_requested(tmp_path, suffix, keep_location):
    packet = make_xmp(
        'e:GPSLatitude="51,28.1N" dji:GpsLongtitude="3.0183" dc:source="roll 7"',
        "<e:GPSLongitude>3,1.1W</e:GPSLongitude>",
    )
    data = convert(tmp_path, ".jpg", {"xmp": packet}, suffix, keep_location=keep_location).read_bytes()
    assert read_image(tmp_path / "in.jpg").metadata.has_location
    assert [value in data for value in (b"51,28.1N", b"3.0183", b"3,1.1W")] == [keep_location] * 3
    assert b"roll 7" in data


@pytest.mark.parametrize(
    ("source_suffix", "save_options"),
    [
        (".jpg", {"xmp": make_xmp('e:GPSLatitude="51,28.1N"')[:-9]}),
        (".jpg", {"exif": make_exif({Tag.XMLPacket: make_xmp('e:GPSLatitude="51,28.1N"')})}),
        (".png", {"pnginfo": make_png_text({"exif:GPSLatitude": "51,28.1N"})}),
    ],
    ids=["malformed XMP", "XMP in EXIF", "ImageMagick text"],
)
def test_position_in_other_fields_is_not_copied(tmp_path, source_suffix, save_options):
    assert b"51,28.1N" not in convert(tmp_path, source_suffix, save_options, ".png").read_bytes()


def test_xmp_orientation_is_applied_once(tmp_path):
    path = convert(tmp_path, ".jpg", {"xmp": make_xmp('tiff:Orientation="6"')}, ".png")
    assert read_image(path).planes.shape == (1, 12, 8, 3)


def test_png_with_large_profile_and_xmp_is_read(tmp_path):
    profile, packet = (
        np.arange(2**19, dtype=np.uint32).tobytes(),
        CREDITS_XMP.replace(b"<dc:r", b" " * 2**21 + b"<dc:r", 1),
    )
    (text := PngInfo()).add_itxt("XML:com.adobe.xmp", packet.decode(), zip=True)
    result = read_image(
        convert(tmp_path, ".png", {"icc_profile": profile, "pnginfo": text}, ".png", depth=16)
    )
    assert (result.metadata.icc_profile, len(result.metadata.xmp) > 2**21) == (profile, True)
    # JPEG cannot store the whole packet.
    assert read_image(convert(tmp_path, ".png", {"pnginfo": text}, ".jpg")).metadata.copyright == NOTICE
