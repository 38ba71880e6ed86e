"""This module draws a roofline and a sweep's curves, in colours for light and dark pages."""

import itertools
import numbers
import textwrap
from typing import Any

import numpy as np

from kernelext.model.bench import Bench, KernelTime, Profile
from kernelext.support.errors import Unavailable
from kernelext.support.wording import quantity
from kernelext.views.bench.words import MOST_KERNELS
from kernelext.views.markup import INK

COLOURS = {"eager": "#e69f00", "compiled": "#3d9be9", "memory": "#d66fb0", "arithmetic": "#12a884"}
_GRID = "#8b949e2e"


def on_roofline(profile: Profile) -> list[tuple[int, KernelTime]]:
    """Return the kernels that can be plotted, with their ranks. One that only moves data can't."""
    return [(at, k) for at, k in enumerate(profile.kernels, 1) if k.intensity and profile.peaks]


def roofline(profile: Profile, ax: Any = None) -> Any:
    if not (points := on_roofline(profile)) or not (peaks := profile.peaks):
        raise Unavailable("A roofline needs a kernel with known FLOPs, and one device's peaks.")
    ax = _axes(ax, (4.3, 2.9), "FLOPs per byte", "FLOP/s")
    xs = [peaks.ridge, *(timed.intensity or 0 for _, timed in points)]
    left, right = min(min(xs) / 2.5, peaks.ridge / 30), max(max(xs) * 2.5, peaks.ridge * 12)
    ys = [peaks.flops, left * peaks.bytes, *(timed.flops_per_second for _, timed in points)]
    bottom = min(ys) / 3
    ax.set(xscale="log", yscale="log", xlim=(left, right), ylim=(bottom, max(ys) * 3))
    arithmetic = f"{quantity(peaks.flops, 'FLOP/s')} in {peaks.dtype}"
    for bound, label, x, start in (
        ("memory", quantity(peaks.bytes, "B/s"), [left, peaks.ridge], left * peaks.bytes),
        ("arithmetic", arithmetic, [peaks.ridge, right], peaks.flops),
    ):
        y = [start, peaks.flops]
        ax.plot(x, y, color=COLOURS[bound], lw=1.6, label=f"{bound}: {label}")
        ax.fill_between(x, bottom, y, color=COLOURS[bound], alpha=0.08, lw=0)
    for _, timed in points:
        size = 3.5 + 10 * np.sqrt(timed.seconds / profile.total)
        dot = {"ms": size, "color": COLOURS[profile.bound(timed) or ""], "alpha": 0.8, "mew": 0}
        ax.plot(timed.intensity, timed.flops_per_second, "o", zorder=3, **dot)
    _number(ax, [(rank, timed) for rank, timed in points if rank <= MOST_KERNELS])
    ax.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
    ax.yaxis.set_major_formatter(lambda value, _: _rounded(quantity(value, "")))
    return _finished(ax)


def _number(ax: Any, points: list[tuple[int, KernelTime]]) -> None:
    """Label the points with their ranks in the table. Those that lie close share one label."""
    to_axes = ax.transData + ax.transAxes.inverted()
    places = {rank: to_axes.transform((k.intensity, k.flops_per_second)) for rank, k in points}
    groups: list[list[int]] = []
    for rank, place in places.items():
        near = (g for g in groups if any((abs(places[r] - place) < (0.1, 0.12)).all() for r in g))
        if group := next(near, None):
            group.append(rank)
        else:
            groups.append([rank])
    for group in groups:
        x, y = np.array([places[rank] for rank in group]).T
        text = textwrap.fill(", ".join(map(str, group)), 11)
        where = {"transform": ax.transAxes, "ha": "center", "va": "top"}
        ax.text(x.mean(), y.min() - 0.045, text, color=INK, size=8.5, weight="bold", **where)


def curves(bench: Bench, ax: Any = None) -> Any:
    if not bench.swept:
        raise Unavailable("Only a --sweep has a curve. The roofline is `profile.plot()`.")
    ax = _axes(ax, (4.3, 2.7), bench.swept, "median and quartiles")
    values = list(dict.fromkeys(row.value for row in bench.rows))
    numeric = all(isinstance(value, numbers.Real) for value in values)
    places = {value: value if numeric else at for at, value in enumerate(values)}
    devices = dict.fromkeys(row.device for row in bench.rows)
    styles = itertools.cycle(("o-", "s--", "^:", "D-."))
    for device, style in zip(devices, styles, strict=False):
        for mode in ("eager", "compiled"):
            rows = [row for row in bench.rows if (row.device, row.mode) == (device, mode)]
            rows.sort(key=lambda row: places[row.value])
            x, y = [places[row.value] for row in rows], [row.median for row in rows]
            label = f"{mode} on {device}" if len(devices) > 1 else mode
            if rows:
                ax.plot(x, y, style, color=COLOURS[mode], ms=4, lw=1.6, label=label)
                low, high = zip(*(row.quartiles for row in rows), strict=True)
                ax.fill_between(x, low, high, color=COLOURS[mode], alpha=0.18, lw=0)
    if numeric and min(values) > 0 and max(values) >= 4 * min(values):
        ax.set_xscale("log")
    medians = [row.median for row in bench.rows]
    if max(medians) > 20 * min(medians):
        ax.set_yscale("log")
        ax.yaxis.get_major_locator().set_params(subs=(1, 3))
    else:
        ax.set_ylim(bottom=0)
    shown = values[:: len(values) // 9 + 1]
    ax.set_xticks([places[value] for value in shown], [str(v).replace("$", r"\$") for v in shown])
    ax.yaxis.set_major_formatter(lambda value, _: _tick(value))
    return _finished(ax)


def _tick(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:g} {unit}" if seconds else "0"


def _rounded(text: str) -> str:
    number, _, prefix = text.partition(" ")
    return f"{float(number):g} {prefix}"


def _axes(ax: Any, size: tuple[float, float], x: str, y: str) -> Any:
    from matplotlib.figure import Figure

    ax = ax or Figure(size, layout="constrained").add_subplot()
    ax.set_xlabel(x, color=INK, size=8)
    ax.set_ylabel(y, color=INK, size=8)
    return ax


def _finished(ax: Any) -> Any:
    ax.minorticks_off()
    ax.tick_params(colors=INK, labelsize=8, length=0)
    ax.grid(color=_GRID, lw=0.6)
    ax.set_axisbelow(True)
    ax.spines[:].set_visible(False)
    where = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0, "ncols": 2}
    ax.legend(frameon=False, fontsize=8, labelcolor=INK, handlelength=1.4, columnspacing=1, **where)
    return ax.figure
