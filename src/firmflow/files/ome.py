"""The OME-XML fields of an OME-TIFF."""

from dataclasses import replace
from typing import Any

import tifffile

from firmflow.errors import InputError
from firmflow.files.metadata import METRES_PER_UNIT, Metadata

_PIXELS_FIELDS = tuple(
    name + unit
    for name in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
    for unit in ("", "Unit")
)
_CHANNEL_FIELDS = (
    *("Name", "Color", "Fluor"),
    *("ExcitationWavelength", "ExcitationWavelengthUnit", "EmissionWavelength", "EmissionWavelengthUnit"),
)
_TIME_UNITS = {"sec": "s", "s": "s", "ms": "ms", "msec": "ms", "min": "min", "h": "h", "hr": "h"}


def read_metadata(xml: str, metadata: Metadata) -> Metadata:
    """Return `metadata` with the fields that all the images in `xml` share."""
    first, *others = map(_read_image_fields, _as_list(tifffile.xml2dict(xml)["OME"]["Image"]))
    fields = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    if any(key.startswith("PhysicalSize") for key in first.keys() - fields.keys()):
        raise InputError("it contains images with different pixel sizes; save them as separate files")
    if (size_x := fields.pop("PhysicalSizeX", 0)) and (size_y := fields.pop("PhysicalSizeY", 0)):
        fields = {"PhysicalSizeXUnit": "µm", "PhysicalSizeYUnit": "µm"} | fields
        metadata = replace(metadata, density=(1 / size_x, 1 / size_y), unit=fields["PhysicalSizeXUnit"])
    return replace(metadata, tiff_variant="ome", description=fields)


def convert_metadata(metadata: Metadata) -> Metadata:
    """Return `metadata` as that of an OME-TIFF. ImageJ's fields are also kept, as a map annotation."""
    if metadata.tiff_variant == "ome":
        return metadata
    imagej_fields = metadata.description
    fields: dict[str, Any] = {}
    for axis, unit_field in (("X", "unit"), ("Y", "yunit"), ("Z", "zunit")):
        metres = METRES_PER_UNIT.get(imagej_fields.get(unit_field, metadata.unit))
        if metres and (metadata.density if axis != "Z" else "spacing" in imagej_fields):
            unit = next(name for name, length in METRES_PER_UNIT.items() if length == metres)
            fields[f"PhysicalSize{axis}Unit"] = "in" if unit == "inch" else unit
    if "PhysicalSizeZUnit" in fields:
        fields["PhysicalSizeZ"] = abs(imagej_fields["spacing"])
    if "finterval" in imagej_fields and (time_unit := _TIME_UNITS.get(imagej_fields.get("tunit", "sec"))):
        fields |= {"TimeIncrement": imagej_fields["finterval"], "TimeIncrementUnit": time_unit}
    if annotation := {key: str(value) for key, value in imagej_fields.items() if key != "LUTs"}:
        fields["MapAnnotation"] = {"Namespace": "imagej", **annotation}
    return replace(metadata, tiff_variant="ome", description=fields, colour_map=None)


def name_axes(axes: str) -> str:
    """Replace the unnamed stack axes in `axes` with those of Z, T and C that are unused."""
    unused = [name for name in "CTZ" if name not in axes]
    return "".join(unused.pop() if name in "QIR" and unused else name for name in axes[::-1])[::-1]


def _read_image_fields(image: dict[str, Any]) -> dict[str, Any]:
    fields = {name: image["Pixels"][name] for name in _PIXELS_FIELDS if name in image["Pixels"]}
    if "AcquisitionDate" in image:
        fields["AcquisitionDate"] = image["AcquisitionDate"]
    channels = _as_list(image["Pixels"].get("Channel", []))
    shared_names = [name for name in _CHANNEL_FIELDS if all(name in channel for channel in channels)]
    if channels and shared_names:
        fields["Channel"] = {name: [str(channel[name]) for channel in channels] for name in shared_names}
    return fields


def _as_list(element: Any) -> list[Any]:
    """Wrap a single element, since `xml2dict` returns a list only for a repeated one."""
    return element if isinstance(element, list) else [element]
