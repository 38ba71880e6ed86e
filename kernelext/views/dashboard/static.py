"""This module shows the dashboard as text, and as the HTML of its widget and its static view."""

import re
from collections.abc import Sequence
from html import escape

from kernelext.features.dashboard.board import Dashboard
from kernelext.features.dashboard.history import Entry, history
from kernelext.model.run import Memory
from kernelext.support.wording import clip
from kernelext.views.code import pre, python_rows
from kernelext.views.dashboard import words
from kernelext.views.markup import card, selectable

_MOST_LINES = 4
_HINTS = (
    "Click a result to open it",
    "Compare it with any other result",
    "Click either result to open it alone",
)
_GONE = (
    '<span class="kx-dash-gone">The kernel that held these results is gone. Run this cell again '
    "for a new dashboard.</span>"
)


def dashboard_text(board: Dashboard) -> str:
    lines = [f"{each.name} ({each.description}): {words.usage(each)}" for each in board.devices]
    lines += ["", history.tally() if history.entries else words.EMPTY]
    for runs in words.cells(history.entries):
        lines += ["", *(f"{n:>4} | {text}" for n, text in _excerpt(runs[0]))]
        for entry in runs:
            parts = words.title(entry), words.facts(entry), words.findings(entry)
            lines.append(f"  {' · '.join(filter(None, parts))}")
            lines += [f"      {edit}"] if (edit := words.edit(entry, runs)) else []
    return "\n".join([*lines, words.dropped(history.dropped)]).rstrip()


def dashboard_html(board: Dashboard) -> str:
    return static_html(board.devices)


def static_html(devices: Sequence[Memory]) -> str:
    return _card("kx-static", "<span>Run the cell to open and compare them</span>", devices, None)


def live_html(devices: Sequence[Memory], chosen: Sequence[int], busy: bool) -> str:
    hint = f"<span>{'Opening…' if busy else _HINTS[len(chosen)]}</span>" * bool(history.entries)
    return _card("", f"{_GONE}{hint}<button data-send>Refresh</button>", devices, chosen)


def _card(kind: str, tools: str, devices: Sequence[Memory], chosen: Sequence[int] | None) -> str:
    """Return the dashboard's HTML. `chosen` is the selected entries, or None in the static view."""
    rows = "".join(_cell(runs, chosen) for runs in words.cells(history.entries))
    body = f"<table{_widths()}>{rows}</table>" if rows else f"<p>{escape(words.EMPTY)}</p>"
    body += f"<p>{words.dropped(history.dropped)}</p>" * bool(history.dropped)
    head = f'<div class="kx-dash-head"><b>{history.tally()}</b> {tools}</div>'
    memory = f'<div class="kx-dash-devices">{"".join(map(_device, devices))}</div>'
    body = f'<div class="kx-dash-history" data-scrolls>{body}</div>'
    return card(f"kx-dash {kind}", head + memory + body, "static.css", "dashboard/dashboard.css")


def _widths() -> str:
    """Give the lengths of the longest labels, as each cell's runs are a table of their own."""
    labels = [(f"#{e.number}", e.magic, words.when(e)) for e in history.entries]
    number, magic, when = (max(map(len, column)) for column in zip(*labels, strict=True))
    return f' style="--kx-number:{number}ch;--kx-magic:{magic}ch;--kx-when:{when}ch"'


def _device(device: Memory) -> str:
    bar = ""
    if device.used is not None and device.total:
        full = ' class="kx-dash-full"' * (device.used > 0.9 * device.total)
        own = f'<u style="width:{device.own / device.total:.1%}"></u>' if device.own else ""
        bar = f'<i><s{full} style="width:{device.used / device.total:.1%}"></s>{own}</i>'
    name = f"<b>{escape(device.name)}</b> <span>{escape(device.description)}</span>"
    return f"<div><div>{name}</div><div>{escape(words.usage(device))}</div>{bar}</div>"


def _excerpt(entry: Entry) -> list[tuple[str, str]]:
    """Return a few numbered lines of an entry's cell, from the one that made the result."""
    lines = [(str(n), clip(text, 100)) for n, text in words.lines(entry)]
    if len(lines) <= _MOST_LINES:
        return lines
    call = rf"[%.]{re.escape(entry.magic)}\b"
    calls = (at for at, (_, text) in enumerate(lines) if re.search(call, text))
    shown = lines[min(next(calls, 0), len(lines) - _MOST_LINES + 1) :][: _MOST_LINES - 1]
    return [*shown, ("", f"# and {len(lines) - len(shown)} other lines")]


def _cell(runs: list[Entry], chosen: Sequence[int] | None) -> str:
    code = pre(python_rows(_excerpt(runs[0]), {}))
    rows = "".join(_run(entry, runs, chosen) for entry in runs)
    return f'<tr><td>{code}</td><td><table class="kx-dash-runs">{rows}</table></td></tr>'


def _run(entry: Entry, runs: list[Entry], chosen: Sequence[int] | None) -> str:
    number, start, action = entry.number, "", ""
    if chosen is not None:
        start = selectable(entries=[number]) + ' class="kx-dash-chosen"' * (number in chosen)
        if number in chosen and len(chosen) == 2:
            action = f"<b>{'AB'[chosen.index(number)]}</b>"
        elif chosen and number not in chosen:
            pair = sorted([chosen[-1], number])  # the older is "before"
            label = f'title="Compare #{pair[0]} with #{pair[1]}"'
            action = f"<button {label}{selectable(entries=pair)}>Compare</button>"
    facts = " · ".join(f"<bdi>{escape(fact)}</bdi>" for fact in words.facts(entry).split(" · "))
    facts += f" <em>{found}</em>" if (found := words.findings(entry)) else ""
    facts += f" <code>{escape(edit)}</code>" if (edit := words.edit(entry, runs)) else ""
    return (
        f"<tr{start}><td><span>#{number}</span></td><td><b>{escape(entry.magic)}</b></td>"
        f"<td>{facts}</td><td><span>{words.when(entry)}</span></td><td>{action}</td></tr>"
    )
