"""Draws time against kernel size when the manual is built. benchmarks.filters.curves writes the data."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib import ticker

PANELS = {
    "dense": ("Dense kernels, with fastmath", "width of the kernel"),
    "series": ("1-D filters, with fastmath", "taps"),
    "gaussians": ("Gaussians, sigma 1 to 20", "taps along each axis"),
}
# A peer looks the same in every panel.
STYLES = {
    "numcol": {"color": "black", "marker": "o", "linewidth": 2.2, "zorder": 3},
    "filter2D": {"color": "C0", "marker": "s", "label": "OpenCV filter2D"},
    "sepFilter2D": {"color": "C0", "marker": "s", "label": "OpenCV sepFilter2D"},
    "GaussianBlur": {"color": "C9", "marker": "x", "label": "OpenCV GaussianBlur"},
    "SciPy": {"color": "C3", "marker": "D", "label": "SciPy ndimage"},
    "CuPy": {"color": "C3", "marker": "D", "label": "CuPy ndimage"},
    "oaconvolve": {"color": "C1", "marker": "^"},
    "fftconvolve": {"color": "C2", "marker": "v"},
    "copy": {"color": "grey", "linestyle": ":"},
}

devices = json.loads(Path("filter_times.json").read_text())  # the plot directive runs this in its own folder
figure = plt.figure(figsize=(11, 3.6 * len(devices)), layout="constrained")
for row, run in zip(figure.subfigures(len(devices), squeeze=False).flat, devices.values(), strict=True):
    row.suptitle(run["hardware"], fontweight="bold")
    for axes, (section, (title, size)) in zip(row.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for name, times in run[section]["ms"].items():
            axes.loglog([*map(int, times)], [*times.values()], **{"label": name} | STYLES[name], markersize=4)
        axes.set_title(f"{title}\n{run[section]['shape']} float32", fontsize="medium")
        axes.set(xlabel=size, ylabel="ms", xticks=[*map(int, run[section]["ms"]["numcol"])])
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:g}")
        axes.tick_params(labelsize="x-small")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="x-small")
