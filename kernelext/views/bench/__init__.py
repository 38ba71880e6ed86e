"""A benchmark as text and static HTML, followed by the explorer with its times."""

from typing import Any

from kernelext.model.bench import Bench
from kernelext.views import live
from kernelext.views.bench.card import bench_html
from kernelext.views.bench.words import bench_text
from kernelext.views.display import card_widget, show, show_trace, trace_widget


def show_bench(bench: Bench) -> None:
    plain = bench.as_text or live.jupyter_kernel() is None
    show(bench_text(bench), None if plain else bench_html(bench))
    # As text, a trace would repeat the list of kernels.
    for trace in () if plain else bench.traces:
        show_trace(trace)


def bench_widget(bench: Bench) -> Any:
    from kernelext.views.widget import Group

    return Group(card_widget(bench_html(bench), len(bench.rows)), *map(trace_widget, bench.traces))
