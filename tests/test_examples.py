"""The files in examples/, and the code and links in the documentation."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from firmflow.operators import kernels
from tests.scenes import add_noise, apply_blur, load_cameraman_image, load_cat_image, to_uint8

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["mri", "ct", "matrix", "own_operator"])
def test_example_beats_baseline(name):
    variables = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert variables["error"] < 0.7 * variables["baseline"]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(python\n|sh\nfirmflow )", page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_documentation_code_runs(run_cli, page):
    """Python blocks get an image `y`, a `kernel` and a mask `lost`. Shell blocks get them as files."""
    kernel, lost = kernels.make_motion_kernel(5, 30), np.eye(48)
    y = add_noise(apply_blur(load_cat_image(48), kernel), 2.5)
    for directory in "scans", "masks", "kernels":
        Path(directory).mkdir()
    for name, image in {
        "photo": y,
        "mask": 255 * lost,
        "scans/a": load_cat_image(48),
        "scans/b": load_cameraman_image(48),
        "masks/a": 255 * lost,
        "masks/b": 255 * lost,
    }.items():
        Image.fromarray(to_uint8(image)).save(f"{name}.png")
    for name in "kernel", "kernels/a", "kernels/b":
        np.savetxt(f"{name}.txt", kernel)
    namespace = {"y": y, "kernel": kernel, "lost": lost}
    for language, block in re.findall("```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(block, namespace)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "firmflow" and arguments[0] != "serve":
                assert run_cli(*arguments)[0]
    assert "result" not in namespace or np.isfinite(np.asarray(namespace["result"].mean)).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if heading:
            titles = re.findall("^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
