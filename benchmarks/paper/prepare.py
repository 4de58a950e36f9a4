"""Crop, resize and split a directory of aligned CelebA or AFHQ-Cat JPEG files, as in the paper."""

import argparse
from pathlib import Path

from benchmarks.paper.protocol import DATASETS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source_directory", type=Path, help="contains the JPEG files")
    parser.add_argument("output_directory", type=Path, help="receives train/, val/ and test/")
    parser.add_argument("--set", choices=DATASETS, required=True)
    options = parser.parse_args()
    DATASETS[options.set].prepare_images(options.source_directory, options.output_directory)


if __name__ == "__main__":
    main()
