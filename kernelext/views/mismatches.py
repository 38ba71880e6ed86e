"""This module draws where in an array the wrong elements lie."""

import math
from typing import Any

import numpy as np

from kernelext.model import Mismatch
from kernelext.views.markup import INK

# These colours are legible on a light page and on a dark one.
RIGHT, NOT_FINITE = "#8b949e33", "#a371f7"
_WRONG = ("#f2c14e", "#e2622b", "#c21a3a")  # from the smallest error to the largest


def plot(mismatch: Mismatch, ax: Any = None) -> Any:
    from matplotlib import colors, ticker
    from matplotlib.figure import Figure

    errors, shape = mismatch.errors, mismatch.shape or (1,)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if ax is None:
        ax = Figure((4.8, 2.4 if rows > 1 else 1.3), layout="constrained").add_subplot()
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    where = {"extent": extent, "aspect": "auto", "interpolation": "nearest", "vmin": 0}
    ax.imshow(np.isinf(errors), cmap=colors.ListedColormap([RIGHT, NOT_FINITE]), vmax=1, **where)
    finite = np.ma.masked_where((errors == 0) | np.isinf(errors), errors)
    if finite.count():
        scale = colors.LinearSegmentedColormap.from_list("errors", _WRONG)
        image = ax.imshow(finite, cmap=scale, **where)
        bar = ax.figure.colorbar(image, ax=ax, pad=0.02, aspect=20 if rows > 1 else 8)
        bar.set_label("absolute error", color=INK, size=8)
        bar.outline.set_visible(False)
        bar.ax.tick_params(colors=INK, labelsize=8, length=0)
        bar.ax.yaxis.get_offset_text().set(color=INK, size=8)
    row, column = divmod(int(np.ravel_multi_index(mismatch.index or (0,), shape)), columns)
    ax.plot(column, row, "o", ms=11, mfc="none", mec="#3d9be9", mew=2, clip_on=False)
    purple = "purple: NaN or inf   " if np.isinf(errors).any() else ""
    ax.set_title(f"grey: right   {purple}ring: the worst", color=INK, size=8, loc="left")
    ax.set_xlabel(f"axis {len(shape) - 1}", color=INK, size=8)
    leading = {1: "", 2: "axis 0"}.get(len(shape), f"axes 0 to {len(shape) - 2}, flattened")
    ax.set_ylabel(leading, color=INK, size=8)
    for axis, size in ((ax.xaxis, columns), (ax.yaxis, rows)):
        locator = ticker.MaxNLocator(6, integer=True) if size > 1 else ticker.NullLocator()
        axis.set_major_locator(locator)
    ax.tick_params(colors=INK, labelsize=8, length=2)
    ax.spines[:].set_visible(False)
    return ax.figure


def sketch(mismatch: Mismatch) -> list[str]:
    """Draw the errors in characters, with `#` where an element is wrong."""
    wrong = mismatch.errors > 0
    for axis, most in enumerate((8, 64)):
        bins = min(wrong.shape[axis], most)
        wrong = np.logical_or.reduceat(wrong, np.arange(bins) * wrong.shape[axis] // bins, axis)
    return ["".join(".#"[int(each)] for each in row) for row in wrong]
