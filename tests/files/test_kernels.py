import json

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from firmflow.errors import InputError
from firmflow.files.kernels import read_angles, read_kernel

KERNEL = np.array([[0.5, 1, 2.25], [3, -4.5, 0]])


def write_text(tmp_path, text):
    (tmp_path / "k.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / "k.txt"


@pytest.mark.parametrize(
    "text",
    [
        "0.5 1 2.25\n3 -4.5 0",
        "  5.0e-01   1.0E+00  2.25\n\n  +3.\t−4.5  0 \n\n",
        "\ufeff0.5,1,2.25\r\n3,-4.5,0\r\n,,\r\n",
        ".5, 1, 2.25,\r3, -4.5, 0,",
        "0,5;1;2,25\n3;-4,5;0",
        "0,5\t1\t2,25\n3\t-4,5\t0",
        "0,5 1 2,25\n3 -4,5 0",
        '"0,5",1,"2,25"\n3,"-4,5",0',
        "PSF, measured 2024\na,b,c\n0.5,1,2.25\n3,-4.5,0",
        "2 x 3 kernel\n# 1 2 3\n0.5 1 2.25 # top\n3 -4.5 0",
        "Größe 3 µm\n0.5 1 2.25\n3 -4.5 0".encode("cp1252"),
        "[[0.5, 1, 2.25],\n [3, -4.5, 0]]",
        "[0.5 1 2.25;\n 3 -4.5 0]",
        str(KERNEL),
        json.dumps(KERNEL.tolist()),
        json.dumps(KERNEL.tolist(), indent=2),
        np.array2string(KERNEL, max_line_width=14),
    ],
)
def test_text_format_variants_are_parsed(tmp_path, text):
    assert_array_equal(read_kernel(write_text(tmp_path, text)), KERNEL, strict=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2 3\n4 5", "line 2 has 2 values"),
        ("1 2 3\n4 x 6", "line 2 has 'x'"),
        ("O.1 2 3\n4 5 6", "line 1 has 'O.1'"),
        ("1,,\n,1\n,,1", "line 2 has 2 values"),
        ("1\t\t3\n4\t\t6", "line 1 has an empty cell"),
        ("0,1,2\n0.1,0.2,0.1", "column numbers"),
        ("0,1,2\n1,2,1\n2,4,2\n1,2,1", "column numbers"),
        ('"","V1","V2"\n"1",5,6\n"2",7,8\n"3",5,6', "row numbers"),
        ("0 .5 .6\n1 .7 .8\n2 .5 .6", "row numbers"),
        ("0,25\n0,5\n0,25", "decimal commas"),
        ("[[1, 2], [3, 4], [5, 6", "brackets"),
        ("[[[1], [2]], [[3], [4]]]", "brackets"),
        ("[1 2 1; 2 4 2]", "line 1 has '1 2 1'"),
        ("1 2 1; 2 4 2\n1 2 1", "line 1 has '1 2 1'"),
        ("#DIV/0!,2,3\n4,5,6", "line 1 has '#DIV/0!'"),
        ("1;2\n3;4.000", "line 2 has '4.000' among integers"),
        ("a,b,c\nabout 0.5,,2\n4,5,6", "line 2 has 'about 0.5'"),
        ("only a title", "no rows"),
        ("1 2".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_or_ambiguous_text_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_kernel(write_text(tmp_path, text))


def test_every_format_gives_the_same_kernel(tmp_path):
    kernel = np.arange(20, dtype=np.uint8).reshape(4, 5) * 13
    Image.fromarray(kernel).save(tmp_path / "grey.png")
    Image.fromarray(kernel).convert("RGBA").save(tmp_path / "rgba.PNG")
    tifffile.imwrite(tmp_path / "k.tif", kernel.astype(np.uint16))
    np.save(tmp_path / "k.npy", kernel[None, None])
    np.savetxt(tmp_path / "k.csv", kernel, delimiter=",", header="shake")
    for path in tmp_path.iterdir():
        assert_array_equal(read_kernel(path), kernel.astype(float), strict=True)


def test_colour_mapped_kernel_is_rejected(tmp_path):
    Image.new("RGB", (3, 3), "purple").save(tmp_path / "k.png")
    with pytest.raises(InputError, match="in colour"):
        read_kernel(tmp_path / "k.png")


@pytest.mark.parametrize("text", ["0 22.5 45", "degrees\n0\n22.5\n45", "0;22,5;45"])
def test_angles_are_a_row_or_a_column(tmp_path, text):
    assert_array_equal(read_angles(write_text(tmp_path, text)), [0, 22.5, 45], strict=True)


def test_angles_with_ambiguous_commas_are_rejected(tmp_path):
    with pytest.raises(InputError, match="decimal points"):
        read_angles(write_text(tmp_path, "0,0\n22,5\n45,0"))


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,,\n,1,\n,,1", np.eye(3)),
        (",,1\r\n,1,\r\n1,,\r\n,,\r\n", np.eye(3)[::-1]),
        ("1,,3\n4,5,6", [[1, 0, 3], [4, 5, 6]]),
        ("2,,\n,,\n,,2", np.diag([2, 0, 2])),
        ("PSF,,,\n,,,\n,0.5,,\n,,0.5,", np.eye(2) / 2),
    ],
)
def test_blank_kernel_cells_are_zeros(tmp_path, delimiter, text, expected):
    text = text.replace(",", delimiter).replace(".", "," if delimiter == ";" else ".")
    assert_array_equal(read_kernel(write_text(tmp_path, text)), expected)


def test_blank_cell_among_angles_is_rejected(tmp_path):
    with pytest.raises(InputError, match="line 1 has an empty cell"):
        read_angles(write_text(tmp_path, "1,,3"))


@pytest.mark.parametrize("value", ["n/a", "N/A", "NA", "#DIV/0!", "#N/A", "#WERT!", "Err:502"])
@pytest.mark.parametrize(
    ("reader", "template"), [(read_kernel, "{0},{0}\n1,2\n3,4"), (read_angles, "{0}\n22.5\n45")]
)
def test_missing_value_in_first_row_is_not_a_title(tmp_path, reader, template, value):
    with pytest.raises(InputError, match=f"line 1 has '{value}'"):
        reader(write_text(tmp_path, template.format(value)))


@pytest.mark.parametrize(
    "text",
    [
        "angle,remark\n0,first\n22.5,\n45,repeated 2 times",
        '0,"first; dark"\n22.5,ok\n45,ok',
        "0;first\n22,5;ok\n45;",
        "0\tfirst\n22.5\n45\t(last)",
        "0 first\n22.5 second\n45 third",
        "3 angles\n0\n22.5\n45",
    ],
)
def test_remarks_beside_angles_are_skipped(tmp_path, text):
    assert_array_equal(read_angles(write_text(tmp_path, text)), [0, 22.5, 45], strict=True)


@pytest.mark.parametrize(
    "text",
    [
        "n/a,first view\n22.5,ok\n45,ok",
        "0 x 45 90",
        "0,<b>first</b>\n22.5,ok",
        "angle,remark\n,first\n22.5,ok",
        "angle,remark\nabout 0,first\n22.5,ok",
        "0,ok\n,no angle\n45,ok",
    ],
)
def test_remark_in_place_of_an_angle_is_rejected(tmp_path, text):
    with pytest.raises(InputError, match=r"line \d has"):
        read_angles(write_text(tmp_path, text))
