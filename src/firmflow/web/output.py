"""Convert a job's result to what the page displays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from firmflow.jobs.restore import FileRestorationResult
from firmflow.operators.base import Region
from firmflow.web import findings
from firmflow.web.downloads import Download
from firmflow.web.findings import Finding
from firmflow.web.layers import Layer, LayerRenderer
from firmflow.web.settings import Settings


@dataclass(frozen=True, eq=False)
class Output:
    """`estimated_blur` has the values for the sliders, if Blur is Auto and they can represent its estimate."""

    layers: dict[str, Layer]
    findings: Sequence[Finding] = ()
    error_description: str = ""
    estimated_blur: dict[str, Any] | None = None
    downloads: Sequence[Download] = ()
    command: str | None = None

    @classmethod
    def from_result(
        cls,
        result: FileRestorationResult,
        renderer: LayerRenderer,
        settings: Settings,
        other_findings: Sequence[Finding],
    ) -> Self:
        all_findings = [*findings.describe_result(result, settings), *other_findings]
        all_findings.sort(key=lambda finding: not finding.is_warning)
        layers = {"restored": renderer.render_image(result.mean, result.missing_mask)}
        for number, sample in enumerate(result.samples, 1):
            layers[f"sample{number}"] = renderer.render_image(sample, result.missing_mask)
        error_description = ""
        if result.std is not None:
            error_levels = renderer.compute_error_levels(result.std)
            layers["error"] = renderer.render_error_map(error_levels)
            error_description = findings.describe_error_map(error_levels, all_findings[0].is_warning)
        blur = findings.get_parametric_blur(result) if settings.blur == "auto" else None
        estimated_blur = None if blur is None else {"shape": blur.shape, "parameters": blur.parameters}
        return cls(layers, all_findings, error_description, estimated_blur)

    def crop(self, region: Region) -> Self:
        return replace(self, layers={name: layer.crop(region) for name, layer in self.layers.items()})

    def to_json(self) -> dict[str, Any]:
        fields = {
            "layers": list(self.layers),
            "findings": [finding.to_json() for finding in self.findings],
            "error_description": self.error_description,
            "estimated_blur": self.estimated_blur,
        }
        if self.command is None:
            return fields
        downloads = [{"label": item.label, "name": item.name} for item in self.downloads]
        return fields | {"command": self.command, "downloads": downloads}
