import runpy
from pathlib import Path


def test_example_beats_adjoint():
    variables = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "with_deepinv.py"))
    assert variables["error"] < variables["baseline"]
