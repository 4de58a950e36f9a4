"""Option declarations shared by several subcommands. `firmflow.jobs.parsing` parses their values."""

from typing import Annotated, Literal

from typer import Option

Blur = Annotated[
    str | None,
    Option(
        metavar="BLUR",
        help="A kernel file, gaussian:STD, disk:RADIUS, motion:LENGTH,DEGREES, or auto. For a Z stack, also a "
        "3-D PSF file, widefield:NA,NANOMETRES or confocal:NA,NANOMETRES.",
    ),
]
Border = Annotated[
    Literal["unknown", "periodic"],
    Option(help="The boundary condition. Real photographs have unknown borders."),
]
Scale = Annotated[
    int, Option(metavar="N", help="The measurement is downsampled by a factor of N.", show_default=False)
]
Missing = Annotated[
    str | None,
    Option(metavar="MASK", help="An image that is non-zero at missing pixels, or random:70% or box:40."),
]
Kspace = Annotated[
    str | None,
    Option(
        metavar="MASK",
        help="MRI: an image that is white at measured frequencies, or auto for the non-zero values.",
    ),
]
Angles = Annotated[
    str | None,
    Option(metavar="N|FILE", help="CT: N equally spaced views over 180°, or a file of angles in degrees."),
]
Noise = Annotated[
    str | None,
    Option(
        metavar="NOISE",
        help="The standard deviation in the file's units (2.5) or as a percentage of its range (1%), "
        "photons:GAIN[,READ[,OFFSET]], a map file, or auto.",
    ),
]

Model = Annotated[
    str | None, Option(metavar="FILE", help="A model file or Hub name, instead of the default model.")
]
Samples = Annotated[int, Option(metavar="N", min=0, max=1000, help="The number of posterior samples.")]
Steps = Annotated[
    int | None,
    Option(metavar="N", min=1, max=1000, help="Steps per sample: fewer for low distortion, more for detail."),
]
Sampler = Annotated[
    Literal["geometric", "equal"] | None, Option(help="The time schedule. The paper uses equal.")
]
Seed = Annotated[int, Option(metavar="N", min=0, max=2**32 - 1, help="The random seed.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu or cuda. By default, cuda if it is available.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Overwrite existing files.")]
Json = Annotated[bool, Option("--json", help="Print JSON, one object per line.")]
