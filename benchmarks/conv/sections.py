"""What is compared on each device, and over which layers."""

from typing import NamedTuple

from benchmarks.conv.layers import PHOTO, Layer


class Section(NamedTuple):
    name: str
    dtype: str
    operation: str = "forward"  # or "relu" (with a bias), "fused", "filter", "grad-image", "grad-weight"
    channels_last: bool = True  # otherwise the peer too must take channels first
    compute_dtype: str | None = None
    fastmath: bool = False

    @property
    def headline(self) -> str:
        """The call that the summary is of."""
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
        Section("channels-first", dtype, channels_last=False),
        Section("grad-image", dtype, operation="grad-image"),
        Section("grad-weight", dtype, operation="grad-weight"),
    ]


_SECTIONS = {
    "cpu": [
        Section("float32", "float32"),
        Section("fastmath", "float32", fastmath=True),
        Section("filter", "float32", operation="filter", channels_last=False),
        *_on_both("float32"),
    ],
    "cuda": [
        Section("float16", "float16"),
        Section("bfloat16", "bfloat16"),
        Section("fused", "float16", operation="fused"),
        Section("fp8", "float16", compute_dtype="float8_e4m3fn"),
        Section("float32", "float32"),
        *_on_both("float16"),
    ],
}
NAMES = tuple(dict.fromkeys(section.name for sections in _SECTIONS.values() for section in sections))


def jobs(device: str, names: list[str], layers: list[Layer]) -> list[Job]:
    sections = [section for section in _SECTIONS[device] if section.name in names]
    return [Job(section, layer) for section in sections for layer in layers if section.covers(layer)]
