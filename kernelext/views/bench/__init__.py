"""A benchmark as text and static HTML, followed by the explorer with its times."""

from kernelext.model.bench import Bench
from kernelext.views import live
from kernelext.views.bench.card import bench_html
from kernelext.views.bench.words import bench_text
from kernelext.views.display import show, show_trace


def show_bench(bench: Bench) -> None:
    plain = bench.as_text or live.jupyter_kernel() is None
    show(bench_text(bench), None if plain else bench_html(bench))
    # As text, a trace would repeat the list of kernels.
    for trace in () if plain else bench.traces:
        show_trace(trace)
