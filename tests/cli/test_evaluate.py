"""firmflow evaluate."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from firmflow.evaluation import Evaluation
from firmflow.measurement.scaling import NoiseLevel
from firmflow.operators.imaging import ConvolutionOperator
from tests.scenes import load_cat_image, to_uint8


def test_evaluate_reports_all_scores(run_cli, clean_directory):
    options = "--blur", "gaussian:1", "--missing", "box:8", "--crop", "40", "--samples", "2", "--steps", "6"
    scores = json.loads(run_cli("evaluate", clean_directory, *options, "--json", "--plot", "plot.png")[0])
    assert scores["images"] == 3 and 22 < scores["psnr"] < 40 and 0.6 < scores["ssim"] < 1
    assert scores["sample_psnr"] < scores["psnr"] and scores["misfit"] < scores["sample_misfit"] < 1.5
    assert scores["coverage"].keys() == {"all", "edges", "holes", "frame"}
    assert (
        0.3
        < scores["coverage"]["all"]["50%"]
        < scores["coverage"]["all"]["90%"]
        < scores["coverage"]["all"]["99%"]
    )
    assert scores["calibration"].keys() == {"all", "low", "middle", "high"}
    assert Image.open("plot.png").width > 500
    assert f"{scores['psnr']:.4g}" in run_cli("evaluate", clean_directory, *options)[0]


@pytest.mark.parametrize("options", [("--angles", "12"), ("--scale", "2"), ("--kspace", "clean/b.png")])
def test_evaluate_accepts_each_operator(run_cli, clean_directory, options):
    for name in "ac":
        Path(f"clean/{name}.png").unlink()
    assert json.loads(run_cli("evaluate", clean_directory, *options, "--json")[0])["psnr"] > 10


def test_evaluate_skips_outputs_and_unreadable_files(run_cli, clean_directory):
    Path("clean/a.restored.png").write_bytes(Path("clean/a.png").read_bytes())
    Path("clean/broken.png").write_text("text")
    stdout, stderr = run_cli("evaluate", clean_directory, "--crop", "16", "--json")
    assert json.loads(stdout)["images"] == 3 and "broken.png" in stderr


def test_scores_are_independent_of_image_order(tiny_model):
    named_images = [
        (name, torch.from_numpy(to_uint8(load_cat_image(size))).movedim(-1, 0))
        for name, size in [("a", 16), ("b", 20)]
    ]
    summaries = []
    for order in (named_images, named_images[::-1]):
        evaluation = Evaluation({"model": tiny_model, "samples": 2, "steps": 3})
        for name, image in order:
            evaluation.add_image(name, image, ConvolutionOperator(), NoiseLevel(9))
        summaries.append(evaluation.compute_summary() | {"seconds": None})
    assert summaries[0] == summaries[1]
