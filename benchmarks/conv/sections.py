"""What is compared on each device, over which layers, and the speed that it should reach."""

from typing import NamedTuple

from benchmarks.conv.layers import PHOTO, Layer


class Section(NamedTuple):
    name: str
    dtype: str
    mean_limit: float
    case_limit: float | None = None
    operation: str = "forward"  # or "relu" (with a bias), "fused", "filter", "grad-image", "grad-weight"
    channels_last: bool = True  # otherwise the peer too must take channels first
    compute_dtype: str | None = None
    fastmath: bool = False

    @property
    def headline(self) -> str:
        """The call that the limits apply to."""
        return "Conv" if self.fastmath else "plain"

    def covers(self, layer: Layer) -> bool:
        if self.operation == "filter" or layer.name == PHOTO.name:
            return self.operation == "filter" and layer.name == PHOTO.name
        if self.fastmath:
            return (layer.rank, layer.kernel, layer.stride) == (2, 3, 1)
        return self.compute_dtype is None or layer.name == "volume"


class Job(NamedTuple):
    section: Section
    layer: Layer

    @property
    def label(self) -> str:
        return f"{self.section.name} {self.layer.name}"


def _on_both(dtype: str) -> list[Section]:
    return [
        Section("channels-first", dtype, 0.8, channels_last=False),
        Section("grad-image", dtype, 0.8, operation="grad-image"),
        Section("grad-weight", dtype, 0.8, operation="grad-weight"),
    ]


_SECTIONS = {
    "cpu": [
        Section("float32", "float32", 1.0, 0.8),
        Section("fastmath", "float32", 2, fastmath=True),
        Section("filter", "float32", 1.0, operation="filter", channels_last=False),
        *_on_both("float32"),
    ],
    "cuda": [
        Section("float16", "float16", 1.0, 0.7),
        Section("bfloat16", "bfloat16", 1.0, 0.7),
        Section("fused", "float16", 1.4, operation="fused"),
        Section("fp8", "float16", 1.2, compute_dtype="float8_e4m3fn"),
        Section("float32", "float32", 1.0),
        *_on_both("float16"),
    ],
}
NAMES = tuple(dict.fromkeys(section.name for sections in _SECTIONS.values() for section in sections))


def jobs(device: str, names: list[str], layers: list[Layer]) -> list[Job]:
    sections = [section for section in _SECTIONS[device] if section.name in names]
    return [Job(section, layer) for section in sections for layer in layers if section.covers(layer)]
