"""`%sparse` on a banded CSR matrix, against matspy's picture in the same run.

It exits with 1 if a target is missed.
"""

import statistics
import sys
import time
import tracemalloc

import matplotlib.pyplot as plt
import matspy
import numpy as np
import scipy.sparse

import kernelext
from kernelext.views.messages import pack
from kernelext.views.sparse import answers
from kernelext.views.sparse.static import layout_html
from kernelext.views.widget import STATIC


def banded(n):
    """Ten entries in each row, within 5,000 of the diagonal."""
    rng = np.random.default_rng(0)
    columns = rng.integers(-5000, 5000, (n, 10), np.int32) + np.arange(n, dtype=np.int32)[:, None]
    buffers = np.ones(10 * n, "f4"), columns.clip(0, n - 1).ravel(), np.arange(n + 1) * 10
    matrix = scipy.sparse.csr_matrix(buffers, shape=(n, n))
    matrix.sum_duplicates()
    return matrix


def median(work, rounds=5):
    taken = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        taken.append(time.perf_counter() - start)
    return 1e3 * statistics.median(taken)


def picture(matrix):
    layout = kernelext.sparse(matrix)
    return layout, pack(answers.opening(layout))


def validated(matrix):
    layout, first = picture(matrix)
    return layout, first + pack(answers.summary(layout))


def slowest_zoom(layout):
    middle, times = layout.shape[0] // 2, []
    for half in (int(middle / 1.5**step) for step in range(1, 29)):
        want = ["tile", 0, *[middle - half, middle + half] * 2]
        times.append(median(lambda want=want: pack(answers.answer(layout, want)), 3))
    return max(times)


def peak_bytes(matrix):
    tracemalloc.start()
    validated(matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    matrix = banded(10**6)
    theirs = median(lambda: plt.close(matspy.spy_to_mpl(matrix)[0]))
    layout, sent = validated(matrix)
    page = (
        len(sent)
        + len(layout_html(layout))
        + sum(f.stat().st_size for f in STATIC.glob("sparse.*"))
    )
    whole, peak = median(lambda: validated(matrix)), peak_bytes(matrix)
    vast = scipy.sparse.coo_array(([1, 2, 3], ([0, 5, 10**9 - 1],) * 2), shape=(10**9, 10**9))
    rows = [
        ("first picture, ms", median(lambda: picture(matrix)), 0.5 * theirs),
        ("the same by plot(), ms", median(lambda: kernelext.sparse(matrix).plot()), 0.5 * theirs),
        ("picture and validation, ms", whole, 1.5 * theirs),
        ("slowest zoom step, ms", slowest_zoom(layout), 50),
        ("sent to the browser, kB", page / 1e3, 500),
        ("extra memory, MB", peak / 1e6, layout.nbytes / 1e6),
        ("three entries in 1e9 x 1e9, ms", median(lambda: validated(vast)), 50),
    ]
    larger = banded(10**7)
    rows += [
        ("100M entries, times as long", median(lambda: validated(larger), 3) / whole, 12),
        ("100M entries, times the memory", peak_bytes(larger) / peak, 12),
    ]
    print(f"{'matspy.spy_to_mpl, ms':32} {theirs:6.1f}")
    for label, value, most in rows:
        print(f"{label:32} {value:6.1f} (at most {most:.0f})")
    return any(value > most for _, value, most in rows)


if __name__ == "__main__":
    sys.exit(main())
