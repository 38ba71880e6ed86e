"""This module shows the result of `%devices` as text and HTML."""

import collections
import textwrap
from collections.abc import Callable, Iterator
from html import escape

from kernelext.cell.framework import TITLES
from kernelext.model import Devices
from kernelext.model.run import Need
from kernelext.support.wording import aligned
from kernelext.targets.table import listed
from kernelext.views.findings import finding_text, paragraphs
from kernelext.views.markup import card, prose, table, wrapped

Row = tuple[str, ...]

_WIDEST = 40
_DEVICE_HEAD = ("framework", "device", "description")
_TARGET_HEAD = ("framework", "target", "state")
_READY = "ready"
_WITHOUT = {  # by the part that a target lacks
    "everything": "unavailable",
    "hlo and below": "no HLO or kernels",
    "ttir and below": "kernels can't be compiled",
    "kernels": "no kernels",
    "emulation": "kernels can't be emulated",
    "running": "kernels can't be run",
    "asm": "no assembly",
}


def devices_text(devices: Devices) -> str:
    tables = [[_DEVICE_HEAD, *_attached(devices)], [_TARGET_HEAD, *_targets(devices)]]
    texts = ["\n".join(aligned(_continued(rows))) for rows in tables if len(rows) > 1]
    texts[:0] = [f"On {devices.host}"] * bool(devices.host)
    notes = [f"{name}: {state}" for name, state in devices.notes]
    return "\n\n".join([*texts, "\n".join([*notes, *map(finding_text, devices.findings)])])


def _continued(rows: list[Row]) -> list[Row]:
    """Continue a long list of targets on further rows, as HTML does by itself."""
    return [
        (first, line, last) if at == 0 else ("", line, "")
        for first, names, last in rows
        for at, line in enumerate(textwrap.wrap(names, _WIDEST, break_on_hyphens=False))
    ]


def devices_html(devices: Devices) -> str:
    body, where = "", escape(f" on {devices.host}") * bool(devices.host)
    if attached := [_cells(row, escape) for row in _attached(devices)]:
        body += f"<p><b>Devices{where}</b> <span>Cells run on these, with %%run_on</span></p>"
        body += table(wrapped("th", *_DEVICE_HEAD), attached)
    if targets := [_cells(row, _state_html) for row in _targets(devices)]:
        body += f"<p><b>Targets{where}</b> <span>Code is generated for these, with -t</span></p>"
        body += table(wrapped("th", *_TARGET_HEAD), targets, selects=False)
    notes = (f"<bdi><b>{escape(name)}</b> {escape(state)}</bdi>" for name, state in devices.notes)
    body += paragraphs(devices.findings, "kx-devices-lacking")
    body += f'<p class="kx-devices-versions">{" ".join(notes)}</p>'
    return card("kx-devices", body, "devices.css")


def _cells(row: Row, as_html: Callable[[str], str]) -> str:
    framework, names, last = row
    return wrapped("td", escape(TITLES[framework]), f"<code>{escape(names)}</code>", as_html(last))


def _state_html(state: str) -> str:
    if state == _READY:
        return f'<b class="kx-devices-ready">✓ {_READY}</b>'
    lack, _, why = state.partition(":")
    return f'<b class="kx-devices-lacking">{escape(lack)}:</b>{prose(why)}'


def _attached(devices: Devices) -> list[Row]:
    return [(row.framework, row.name, row.description) for row in devices.rows]


def _targets(devices: Devices) -> Iterator[Row]:
    """Yield a row for each state, which the targets in that state share."""
    alike = collections.defaultdict(list)
    for each in devices.targets:
        for state in [*map(_state, each.needs)] or [_READY]:
            alike[each.framework, state].append(each.target)
    return ((framework, listed(names), state) for (framework, state), names in alike.items())


def _state(need: Need) -> str:
    fix = f". Run `{need.command}`" if need.command else ""
    return f"{_WITHOUT.get(need.part, need.part)}: {need.reason}{fix}"
