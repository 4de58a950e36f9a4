"""Copy a run's model to benchmarks/weights, adding its terms of use and its inflation.

Choose STRENGTH and PIVOT so that `benchmarks.paper.table --part val --sampled N` gives ratios near 1.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import firmflow
from benchmarks.paper.protocol import DATASETS, WEIGHTS_DIRECTORY
from firmflow.inflation import Inflation

TERMS = "For non-commercial research only, as its training images are."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory", type=Path, metavar="RUN")
    parser.add_argument("--set", choices=DATASETS, required=True)
    parser.add_argument("--inflation", type=float, nargs=2, metavar=("STRENGTH", "PIVOT"), required=True)
    options = parser.parse_args()
    model = firmflow.load(options.run_directory / "model.safetensors")
    record = [*model.record[:-1], model.record[-1] | {"data": options.set, "terms": TERMS}]
    model = replace(model, record=record, inflation=Inflation(*options.inflation))
    model.save(WEIGHTS_DIRECTORY / f"{options.set}.safetensors")


if __name__ == "__main__":
    main()
