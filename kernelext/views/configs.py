"""This module shows a Triton kernel's configurations and its accesses, as tables."""

from collections.abc import Sequence
from html import escape

from kernelext.model import Access, Config
from kernelext.model.stage import Configs
from kernelext.support.wording import aligned, count, in_memory
from kernelext.views.markup import card, prose, table, wrapped

_NO_CONFIGS = "No configurations: only a Triton kernel of a PyTorch cell has them."
_NO_ACCESSES = "No accesses: they are read only from a compiled Triton kernel."
_FIGURES = ("grid", "registers", "spills", "shared", "occupancy", "limited by")
_ACCESSES = ("line", "source line", "kind", "buffer", "width", "coalesced", "why")


def configs_text(configs: Configs) -> str:
    if not configs:
        return _NO_CONFIGS
    problems = [f"[{at}] {each.problem}" for at, each in enumerate(configs) if each.problem]
    return "\n".join([_heading(configs), *aligned(_config_rows(configs)), *problems])


def configs_html(configs: Configs) -> str:
    if not configs:
        return escape(_NO_CONFIGS)
    head, *rows = _config_rows(configs)
    cells = [wrapped("td", *map(escape, row)) for row in rows]
    for at, config in enumerate(configs):
        if config.occupancy or config.problem:
            *start, occupancy, limit = map(escape, rows[at])
            bar = f'<span class="kx-bar" style="--kx-share:{config.occupancy:.0%}"></span>'
            shown = bar + occupancy if config.fits else f'<b class="kx-unfit">{occupancy}</b>'
            cells[at] = wrapped("td", *start, shown, limit)
    problems = (f"[{at}] {prose(c.problem)}" for at, c in enumerate(configs) if c.problem)
    body = table(wrapped("th", *map(escape, head)), cells, selects=False)
    body = f"<p><b>{escape(_heading(configs))}</b></p>{body}{wrapped('p', *problems)}"
    return card("kx-configs", body, "configs.css")


def accesses_text(accesses: Sequence[Access]) -> str:
    rows = [_ACCESSES, *map(_access_row, accesses)]
    return "\n".join(aligned(rows)) if accesses else _NO_ACCESSES


def accesses_html(accesses: Sequence[Access]) -> str:
    if not accesses:
        return escape(_NO_ACCESSES)
    rows = []
    for access in accesses:
        *start, verdict, why = map(escape, _access_row(access))
        verdict = f'<b class="kx-unfit">{verdict}</b>' if access.coalesced is False else verdict
        rows.append(wrapped("td", *start, verdict, why))
    body = table(wrapped("th", *_ACCESSES), rows, selects=False)
    return card("kx-configs kx-accesses", body, "configs.css")


def columns(configs: Sequence[Config]) -> list[str]:
    """Name the values that get a column. Of many, those that never vary go in the heading."""
    names = list(dict.fromkeys(name for config in configs for name in config.values))
    varying = [name for name in names if len({c.values.get(name) for c in configs}) > 1]
    return varying if varying and len(names) > 5 else names


def common_values(configs: Sequence[Config]) -> str:
    """Return a sentence on the values that get no column, if there are any."""
    names = columns(configs)
    fixed = [f"{name}={each}" for name, each in configs[0].values.items() if name not in names]
    return f"All have {', '.join(fixed)}." * bool(fixed)


def _heading(configs: Configs) -> str:
    unfit = sum(not config.fits for config in configs)
    counts = count(len(configs), "configuration") + f", of which {unfit} can't launch" * bool(unfit)
    return f"{configs.title}: {counts}. {common_values(configs)}".removeprefix(": ").rstrip()


def _config_rows(configs: Sequence[Config]) -> list[Sequence[str]]:
    names = columns(configs)
    rows: list[Sequence[str]] = [("", *names, *_FIGURES)]
    for at, config in enumerate(configs):
        if config.fits:
            occupancy = "unknown" if config.occupancy is None else f"{config.occupancy:.0%}"
        else:
            occupancy = "can't compile" if config.registers is None else "can't launch"
        figures = (
            config.launch and "x".join(map(str, config.launch.grid)),
            config.registers,
            config.spills,
            None if config.shared_bytes is None else in_memory(config.shared_bytes),
            occupancy,
            config.limited_by,
        )
        cells = (f"[{at}]", *map(config.values.get, names), *figures)
        rows.append(["" if cell is None else str(cell) for cell in cells])
    return rows


def _access_row(access: Access) -> Sequence[str]:
    return (
        str(access.line or ""),
        str(access.source_line or ""),
        access.kind + f" ({access.via})" * bool(access.via),
        access.buffer or "unknown",
        f"{access.width} B" if access.width else "a tile" if access.via == "TMA" else "unknown",
        {True: "yes", False: "no", None: "unknown"}[access.coalesced],
        access.reason,
    )
