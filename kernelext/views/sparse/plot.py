"""This module draws a `Layout`'s pattern as a matplotlib figure."""

from typing import Any

import numpy as np
from matplotlib import colors, ticker
from matplotlib.figure import Figure

from kernelext.model.sparse.layout import Layout
from kernelext.model.sparse.storage import bracketed
from kernelext.model.sparse.values import brief
from kernelext.views.markup import INK

# These are the widget's colours, which show on a light page and on a dark one.
SCALE = ("#7db8f0", "#3d7fe0", "#7a4fd6", "#d6409f")
_CELLS = 400
_MOST_LABELLED = 12  # rows or columns


def plot(layout: Layout, ax: Any, plane: int) -> Any:
    storage = layout._unchanged()
    rows, columns = max(1, storage.rows), max(1, storage.columns)
    aspect = min(max(rows / columns, 1 / 6), 6)
    if ax is None:
        ax = Figure((4.8, 0.8 + 3.3 * min(1, aspect)), layout="constrained").add_subplot()
    window = storage.whole._replace(plane=plane)
    _, _, height, width, counts = layout._picture.tile(window, _CELLS)
    labelled = max(rows, columns) <= _MOST_LABELLED
    if counts.any():
        most = int(counts.max())
        shades = SCALE[1:] if most == 1 and not labelled else SCALE
        scale = colors.LinearSegmentedColormap.from_list("entries", shades)
        extent = (-0.5, counts.shape[1] * width - 0.5, counts.shape[0] * height - 0.5, -0.5)
        where = {"extent": extent, "interpolation": "nearest", "aspect": "auto"}
        norm = colors.PowerNorm(0.5, 1, max(2, most))
        image = ax.imshow(np.ma.masked_equal(counts, 0), cmap=scale, norm=norm, **where)
        if max(counts.shape) > 100 and np.count_nonzero(counts) < 200:  # one pixel is easy to miss
            down, across = np.nonzero(counts)
            centres = ((at + 0.5) * step - 0.5 for at, step in ((across, width), (down, height)))
            tints = image.to_rgba(counts[down, across])
            ax.scatter(*centres, s=12, c=tints, marker="s", clip_on=False)
        if most > 1:
            ticks = ticker.MaxNLocator(4, integer=True)
            bar = ax.figure.colorbar(image, ax.inset_axes((1.03, 0, 0.03, 1)), ticks=ticks)
            bar.set_label(f"slots in a cell of {height:,} by {width:,}", color=INK, size=8)
            bar.outline.set_visible(False)
            bar.ax.tick_params(colors=INK, labelsize=8, length=0)
    if labelled:
        _label(layout, ax, plane)
    if storage.plane_shape and storage.planes:
        batch = bracketed(storage.index(plane, 0, 0)[:-2])
        ax.set_title(f"batch {batch}, of {storage.planes:,}", color=INK, size=8, loc="left")
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), box_aspect=aspect)
    for axis, share in ((ax.xaxis, min(1, 1 / aspect)), (ax.yaxis, min(1, aspect))):
        intervals = max(2, int(5 * share))
        axis.set_major_locator(ticker.MaxNLocator(intervals, integer=True, min_n_ticks=1))
        axis.set_major_formatter(ticker.EngFormatter(sep=""))
    ax.tick_params(colors=INK, labelsize=8, length=2)
    ax.spines[:].set_color("#8b949e66")
    return ax.figure


def _label(layout: Layout, ax: Any, plane: int) -> None:
    storage = layout._storage
    slot, _, row, column = layout._picture.close_up(storage.whole._replace(plane=plane))
    for place in set(zip(column.tolist(), row.tolist(), strict=True)):
        values = storage.data.items[slot[(column == place[0]) & (row == place[1])]]
        text = " + ".join(map(brief, values)) if len(values) < 3 else f"{brief(values[0])} + …"
        size = min(10, 72 / max(storage.rows, storage.columns))
        colour = "white" if len(values) > 1 else "#10243e"
        ax.text(*place, text, ha="center", va="center", size=size, color=colour)
