"""firmflow's time against that of DPIR as published, which is eight calls of DRUNet. Requires deepinv.

DRUNet has random weights and channels-last memory. One call is timed, and DPIR's solves are excluded.
"""

import torch
from deepinv.models import DRUNet

from benchmarks.case import to_batch
from benchmarks.compare import build_parser, parse_options, time_interleaved
from benchmarks.table import print_rows
from benchmarks.tasks import TASKS

DPIR_CALL_COUNT = 8


def main() -> None:
    options = parse_options(build_parser(__doc__, ["shake", "gaussian", "x2", "x4", "scattered"]))
    if options.timed < 1:
        raise SystemExit(f"--timed must be at least 1, got {options.timed}.")
    network = DRUNet(pretrained=None).to(memory_format=torch.channels_last).requires_grad_(False).eval()
    cases_by_image = list(
        zip(
            *(
                TASKS[task].load_cases(options.data_directory, image_count=options.timed)
                for task in options.tasks
            ),
            strict=True,
        )
    )

    def run_drunet(cases: tuple) -> None:
        # Crop to a multiple of DRUNet's stride. Otherwise deepinv runs it on four overlapping quarters.
        height, width = (side - side % 8 for side in cases[0].truth.shape[:2])
        network(to_batch(cases[0].truth[:height, :width]).to(memory_format=torch.channels_last), 0.1)

    firmflow_methods = [
        lambda cases, i=i: cases[i].run_firmflow(options.model) for i in range(len(options.tasks))
    ]
    call_seconds, *seconds = time_interleaved([run_drunet, *firmflow_methods], cases_by_image)
    rows = [
        {
            "task": task,
            "seconds": duration,
            "dpir_seconds": DPIR_CALL_COUNT * call_seconds,
            "ratio": DPIR_CALL_COUNT * call_seconds / duration,
        }
        for task, duration in zip(options.tasks, seconds, strict=True)
    ]
    print_rows(rows, options.json)


if __name__ == "__main__":
    main()
