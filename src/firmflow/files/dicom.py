"""DICOM input, through the optional pydicom. Patient identifiers are discarded."""

from pathlib import Path
from typing import Any

import numpy as np

from firmflow.errors import InputError
from firmflow.files.compression import Compression, inspect_bitstream
from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import Metadata
from firmflow.files.reading import check_pixel_count, import_optional_dependency


def read_image(path: Path) -> ImageFile:
    pydicom = import_optional_dependency("pydicom", "dicom")
    dataset = pydicom.dcmread(path, defer_size="1 MB")
    if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise InputError("it is a DICOM file without pixel data")
    frame_count, syntax = int(dataset.get("NumberOfFrames") or 1), dataset.file_meta.TransferSyntaxUID
    check_pixel_count(frame_count * dataset.Rows * dataset.Columns)
    try:
        frames = dataset.pixel_array.reshape(frame_count, dataset.Rows, dataset.Columns, -1)
    except RuntimeError as error:
        raise InputError(
            f"no installed decoder could read its {syntax.name}; try pip install pylibjpeg pylibjpeg-libjpeg"
        ) from error
    bit_depth = dataset.get("BitsStored")
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        frames, bit_depth = pydicom.pixels.apply_color_lut(frames[..., 0], dataset), None
    rescale_groups = [
        _get_functional_group(dataset, index, "PixelValueTransformationSequence")
        for index in range(frame_count)
    ]
    if any(
        "ModalityLUTSequence" in group or _get_rescale_parameters(group) != (1, 0) for group in rescale_groups
    ):
        rescaled = map(pydicom.pixels.apply_modality_lut, frames, rescale_groups, strict=False)
        frames = np.stack([frame.astype(np.float32) for frame in rescaled])
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        frames = _invert_values(frames, bit_depth)
    is_lossy, quantisation_step = Compression(False)
    if syntax.is_encapsulated:
        is_lossy, quantisation_step = inspect_bitstream(
            next(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count))
        )
    spacing = _get_functional_group(dataset, 0, "PixelMeasuresSequence").get("PixelSpacing") or dataset.get(
        "ImagerPixelSpacing"
    )
    # DICOM spacing is (row, column), in millimetres.
    density = (10 / spacing[1], 10 / spacing[0]) if spacing and min(spacing) > 0 else None
    axes = "Q" * (frame_count > 1) + "YX" + "S" * (frames.shape[-1] > 1)
    return ImageFile.from_array(
        frames.reshape([length for length, name in zip(frames.shape, "QYXS", strict=True) if name in axes]),
        axes,
        bit_depth=bit_depth,
        compressed=is_lossy or dataset.get("LossyImageCompression") == "01",
        quantisation_step=quantisation_step
        and quantisation_step * abs(_get_rescale_parameters(rescale_groups[0])[0]),
        metadata=Metadata(density=density, unit="cm"),
    )


def _invert_values(frames: np.ndarray, bit_depth: int | None) -> np.ndarray:
    """Mirror MONOCHROME1 values, whose minimum is white, within the integer range or the floats' own range."""
    if frames.dtype.kind == "f":
        return np.nanmin(frames) + np.nanmax(frames) - frames
    return 2**bit_depth - 1 - frames if frames.dtype.kind == "u" and bit_depth else ~frames


def _get_functional_group(dataset: Any, frame: int, name: str) -> Any:
    """Return the functional group `name` of `frame` in an enhanced file, or else the top-level dataset."""
    frame_groups = dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    groups = [*frame_groups, *dataset.get("SharedFunctionalGroupsSequence", [])]
    return next((group[name][0] for group in groups if name in group), dataset)


def _get_rescale_parameters(dataset: Any) -> tuple[float, float]:
    return dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
