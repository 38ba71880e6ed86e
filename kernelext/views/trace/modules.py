"""This module shows a trace's modules as a tree: in text, in HTML, and for the explorer."""

from collections.abc import Iterator
from html import escape

from kernelext.model import Origin
from kernelext.model.modules import ModuleRow, Modules
from kernelext.support.wording import aligned, duration, in_memory, quantity, rough_time
from kernelext.views.markup import card, table, wrapped
from kernelext.views.trace import messages

_NONE = "No modules: the cell launches no kernel."


def modules_text(modules: Modules) -> str:
    return "\n".join(aligned(list(_rows(modules, "  ")))) if modules else _NONE


def modules_html(modules: Modules) -> str:
    if not modules:
        return _NONE
    head, *rows = (list(map(escape, row)) for row in _rows(modules, "\u2003"))
    body = table(wrapped("th", *head), (wrapped("td", *row) for row in rows), selects=False)
    return card("kx-configs kx-module-table", body, "configs.css")


def _rows(modules: Modules, indent: str) -> Iterator[list[str]]:
    yield ["module", "class", *_headings(modules)]
    for depth, row in modules.walk():
        name = indent * depth + row.name + f" \u00d7{row.repeats}" * (row.repeats > 1)
        yield [name, row.kind, *(text for text, _ in _figures(row, modules.measured))]


def _headings(modules: Modules) -> list[str]:
    time = "measured" if modules.measured else "estimated"
    has_time, has_memory = modules[0].seconds is not None, modules[0].memory is not None
    return [*[time] * has_time, "launches", "FLOPs", "bytes", *["memory"] * has_memory]


def _figures(row: ModuleRow, is_measured: bool) -> Iterator[tuple[str, float]]:
    if row.seconds is not None:
        text = duration(row.seconds) if is_measured else f"~{rough_time(row.seconds)}"
        yield text if row.seconds else "", row.seconds
    yield f"{row.launches:,}" if row.launches else "", row.launches
    yield quantity(row.flops, "").strip() if row.flops else "", row.flops
    yield quantity(row.nbytes, "B") if row.nbytes else "", row.nbytes
    if row.memory is not None:
        yield in_memory(row.memory) if row.memory else "", row.memory


def modules_payload(modules: Modules) -> messages.Modules:
    rows = [
        messages.ModuleRow(
            depth, row.name, row.kind, row.repeats, row.paths, [*_figures(row, modules.measured)]
        )
        for depth, row in modules.walk()
    ]
    return messages.Modules(_headings(modules) if modules else [], rows)


def chains_payload(origins: tuple[Origin, ...]) -> tuple[list[messages.Chain], list[int]]:
    """Return each chain of modules once, and the index of each origin's."""
    chains: dict[messages.Chain, int] = {}
    indices = [chains.setdefault(origin.modules, len(chains)) for origin in origins]
    return list(chains), indices
