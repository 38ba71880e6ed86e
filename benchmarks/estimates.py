"""Compare estimates with times that were measured on real cards, on rows that the fit didn't see.

    python benchmarks/estimates.py FOLDER [--fit]

FOLDER has NeuSight's and KernelBench's times, as docs/estimates.md describes. With --fit,
this prints new constants for kernelext/analysis/timing/constants.py instead.
"""

import collections
import math
import statistics
import sys
from pathlib import Path

import numpy as np
import timings
from scipy.optimize import least_squares

from kernelext.analysis.timing import constants, timed, timed_on
from kernelext.analysis.timing.constants import Kernels, Shares
from kernelext.analysis.timing.machine import Machine
from kernelext.targets.card import Card
from kernelext.targets.cards import rated

TARGETS = {"products": 0.10, "pointwise work": 0.10, "convolutions": 0.25}  # for the median error
HELD = 0.75, 0.90  # the share of rows that the range must hold
WILD = 0.08  # the fit is for the median, so a larger error than this counts less and less
LEAST_RANGE = 0.8, 1.4  # five constants fitted to 15 convolutions would flatter themselves
PRODUCTS = ["product", "ramp", "narrow", "batched", "exposed", "burst", "bias"]
SWEEPS = ["place", "tap", "operation", "trip"]
CONVOLUTIONS = {
    "float32 convolutions": ["direct", "winograd", "transform"],
    "TF32 convolutions": ["convolution", "volume", "volume_direct", "stored", "strided"],
}


def card(board):
    return rated(Card(board, "", 0))


def family(row):
    families = timed(row.steps, card(row.board)).families
    return max(families.keys() - {"launch costs"}, key=families.get)


def grouped(rows):
    groups = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in rows:
        groups[row.board][family(row)].append(row)
    return groups


def misses(rows, machine):
    """Return the logarithm of each measured time over its estimate."""
    return np.array([math.log(r.seconds / sum(timed_on(r.steps, machine).seconds)) for r in rows])


def fitted(machine, names, rows):
    """Return the machine with these constants fitted to these rows."""
    first = np.log([(machine.shares._asdict() | machine.kernels._asdict())[n] for n in names])

    def changed(values):
        new = dict(zip(names, values, strict=True))
        shares, kernels = (
            old._replace(**{name: new[name] for name in new.keys() & old._fields})
            for old in (machine.shares, machine.kernels)
        )
        return Machine(machine.card, shares, kernels)

    def errors(logs):  # the second part keeps a constant that no row decides where it was
        return np.concatenate([misses(rows, changed(np.exp(logs).tolist())), 0.03 * (logs - first)])

    best = np.exp(least_squares(errors, first, loss="cauchy", f_scale=WILD).x)
    return changed([float(f"{value:.3g}") for value in best])


def fit_board(board, families, kernels):
    """Fit a card's shares, and the kernels' constants too unless they are given."""
    start = Shares(product=0.5, tensor=constants.shares(card(board)).tensor)
    machine = Machine(card(board), start, kernels or Kernels())
    others = {"float32 products", *CONVOLUTIONS}
    swept = [row for name, rows in families.items() if name not in others for row in rows]
    machine = fitted(machine, ["memory", "rows", *([] if kernels else SWEEPS)], swept)
    machine = fitted(machine, PRODUCTS, families["float32 products"])
    for name, own in CONVOLUTIONS.items():
        machine = fitted(machine, own, families[name]) if name in families else machine
    return machine


def fit(rows):
    kernels, shares, ranges = None, {}, {}
    groups = grouped(row for row in rows if not row.held_out)
    for board in timings.BOARDS.values():  # the H100 comes first
        machine = fit_board(board, groups[board], kernels)
        kernels, shares[board] = machine.kernels, machine.shares[:-1]
        ranges[board] = {}
        for name, own in sorted(groups[board].items()):
            # These are the quantiles that hold four in five new rows, however few were fitted.
            low, high = np.exp(np.quantile(misses(own, machine), [0.1, 0.9], method="weibull"))
            least = LEAST_RANGE if name in CONVOLUTIONS else (1, 1)
            low, high = min(float(low), least[0]), max(float(high), least[1])
            ranges[board][name] = round(low, 3), round(high, 3)
    listed = "".join(f"    {board!r}: Shares{values},\n" for board, values in shares.items())
    print(f"KERNELS = Kernels{tuple(kernels)}")
    print(f"FITTED: Mapping[str, Shares] = {{\n{listed}}}")
    print(f"RANGES: Mapping[str, Mapping[str, tuple[float, float]]] = {ranges}")


def report(rows):
    missed, inside = False, []
    print(f"{'card':22} {'family':21} {'rows':>5} {'median error':>13} {'in range':>9}")
    groups = grouped(row for row in rows if row.held_out)
    for board in timings.BOARDS.values():
        for name, own in sorted(groups[board].items()):
            pairs = [(row.seconds, timed(row.steps, card(board))) for row in own]
            error = statistics.median(abs(sum(t.seconds) / real - 1) for real, t in pairs)
            held = [t.low <= real <= t.high for real, t in pairs]
            most = next((most for noun, most in TARGETS.items() if name.endswith(noun)), math.inf)
            note = f"  misses {most:.0%}" * (error > most)
            print(f"{board:22} {name:21} {len(own):5} {error:13.1%} {np.mean(held):9.0%}{note}")
            missed, inside = missed or error > most, inside + held
    print(f"The range holds {np.mean(inside):.1%} of {len(inside):,} rows.")
    return missed or not HELD[0] <= np.mean(inside) <= HELD[1]


def main():
    folders = [Path(each) for each in sys.argv[1:] if each != "--fit"]
    if len(folders) != 1 or not (folders[0] / "kernelbench-h100.jsonl").exists():
        return __doc__
    rows = [*timings.neusight(folders[0]), *timings.kernelbench(folders[0])]
    return fit(rows) if "--fit" in sys.argv else report(rows)


if __name__ == "__main__":
    sys.exit(main())
