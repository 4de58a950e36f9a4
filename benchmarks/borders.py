"""The time and quality of unknown borders, for the four motion kernels on the 512² validation photographs.

    periodic            periodic data and a periodic operator: the reference for time and quality
    unknown             the blur includes pixels from outside the image, and the operator models that
    assumed periodic    the same data with a periodic operator

y is 512² in every case. The pixels outside are the photograph's reflection, which no operator assumes.
σ is 1 %. "Frame" is the outer 16 pixels, and the time ratio is relative to the periodic case.
"""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks import figures
from benchmarks.compare import build_parser, parse_options, time_interleaved
from benchmarks.table import print_rows
from benchmarks.tasks import TASKS, PhotographCase
from firmflow.evaluation.summary import compute_mean_coverage

FRAME_WIDTH = 16
CORNER = np.s_[:160, :160]


def make_border_cases(periodic: PhotographCase) -> dict[str, PhotographCase]:
    frame_mask = np.ones(periodic.truth.shape[:2], bool)
    frame_mask[FRAME_WIDTH:-FRAME_WIDTH, FRAME_WIDTH:-FRAME_WIDTH] = False
    periodic = replace(periodic, region_masks={"frame": frame_mask})
    margin = max(periodic.kernel.shape)
    scene = np.pad(periodic.truth, [(margin, margin), (margin, margin), (0, 0)], mode="symmetric")
    y = TASKS["shake"].make_case(periodic.name, scene, periodic.kernel).y[margin:-margin, margin:-margin]
    assumed = replace(periodic, y=np.ascontiguousarray(y))
    return {"periodic": periodic, "unknown": replace(assumed, border="unknown"), "assumed periodic": assumed}


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--picture", type=Path, metavar="FILE", help="plot a corner for each kernel")
    parser.set_defaults(images=8, timed=4)
    options = parse_options(parser)

    scenes = [
        make_border_cases(case)
        for case in TASKS["shake"].load_cases(options.data_directory, "val", options.images)
    ]
    methods = [lambda scene, name=name: scene[name].run_firmflow(options.model) for name in scenes[0]]
    seconds = time_interleaved(methods, scenes[: options.timed])
    corners = [{"truth": s["unknown"].truth[CORNER], "blurred": s["unknown"].y[CORNER]} for s in scenes]
    rows = []
    for name, duration in zip(scenes[0], seconds, strict=True):
        scores, frame_psnr = [], []
        for scene, panels in zip(scenes, corners, strict=True):
            case = scene[name]
            result, score = case.score_firmflow(options.model)
            panels[name] = result.mean[CORNER]
            scores.append(score)
            frame_psnr.append(case.compute_psnr(result.mean, case.region_masks["frame"]))
        rows.append(
            {
                "borders": name,
                "psnr": fmean(score.scalars["psnr"] for score in scores),
                "frame_psnr": fmean(frame_psnr),
                "coverage": compute_mean_coverage(scores),
                "frame_coverage": compute_mean_coverage(scores, "frame"),
                "seconds": duration,
                "time_ratio": duration and duration / seconds[0],
            }
        )
    print_rows(rows, options.json)
    if options.picture:
        figures.plot_image_grid(corners[:4], options.picture)


if __name__ == "__main__":
    main()
