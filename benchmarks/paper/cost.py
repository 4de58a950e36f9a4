"""firmflow's time on CelebA's tasks against ten calls of the paper's U-Net, which is the cost of N = 2.

The U-Net is diffusers' `UNet2DModel` with the paper's architecture, random weights and channels-last memory.
The paper's network has 34.5 M parameters and takes 49.8 GFLOP per call.
"""

import torch
from diffusers import UNet2DModel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.compare import build_parser, parse_options, time_interleaved
from benchmarks.paper.protocol import DATASETS, TASKS, WEIGHTS_DIRECTORY
from benchmarks.table import print_rows

UNET_CALL_COUNT = 10


@torch.inference_mode()
def main() -> None:
    parser = build_parser(__doc__, TASKS, exclude=["images"])
    parser.set_defaults(model=WEIGHTS_DIRECTORY / "celeba.safetensors")
    options = parse_options(parser)
    if options.timed < 1:
        raise SystemExit(f"--timed must be at least 1, got {options.timed}.")
    unet = UNet2DModel(
        block_out_channels=(32, 64, 128, 256),
        layers_per_block=6,
        down_block_types=("DownBlock2D",) * 3 + ("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * 3,
        attention_head_dim=256,
    ).to(memory_format=torch.channels_last)
    x = torch.zeros(1, 3, 128, 128).to(memory_format=torch.channels_last)
    with FlopCounterMode(display=False) as counter:
        unet.requires_grad_(False)(x, 0)
    parameter_count = sum(weight.numel() for weight in unet.parameters())
    print_rows(
        [{"million_parameters": parameter_count / 1e6, "GFLOP": counter.get_total_flops() / 1e9}],
        options.json,
    )

    methods = [
        lambda _: unet(x, 0),
        lambda case: case.run_firmflow(options.model),
        lambda case: case.run_firmflow(options.model, samples=1),
    ]
    rows = []
    for task in options.tasks:
        cases = DATASETS["celeba"].load_cases(task, options.data_directory / "test", options.timed)
        call_seconds, mean_seconds, sample_seconds = time_interleaved(methods, cases)
        paper_seconds = UNET_CALL_COUNT * call_seconds
        row = {"task": task, "seconds": mean_seconds, "seconds_with_sample": sample_seconds}
        rows.append(row | {"paper_seconds": paper_seconds, "ratio": paper_seconds / mean_seconds})
    print_rows(rows, options.json)


if __name__ == "__main__":
    main()
