"""This module shows a `Bench` as static HTML."""

from html import escape

from kernelext.model.bench import Bench, Profile
from kernelext.support.wording import clip, duration
from kernelext.views.bench import plots, words
from kernelext.views.bench.words import Share, percent
from kernelext.views.findings import paragraphs
from kernelext.views.highlight import pieces, source_spans
from kernelext.views.markup import card, image, table

_LEFT = ("device", "mode")
_GREY = "#8b949e"
_HINTS = {
    "median": "From the call until the device is done",
    "spread": "The interquartile range, over the median",
    "estimate": "What %%kernels predicts for this card. It isn't measured",
    "compile": "Once, and not part of the median. Eager JAX compiles each operation",
    "dispatch": "Until the call returns. The device works meanwhile, and after",
    "execution": "Between two CUDA events, or the median times the kernels' share of a profile",
    "peak memory": "Beyond the inputs",
}


def bench_html(bench: Bench) -> str:
    title = f"<b>{escape(words.verdict(bench))}</b> <span>{escape(words.setting(bench))}</span>"
    curves = image(bench.plot(), "Time against the swept variable", dpi=192) if bench.swept else ""
    findings = paragraphs(bench.findings, "kx-bench-finding")
    profiles = "".join(_profile(bench, profile) for profile in bench.profiles)
    body = f"<p>{title}</p>{_beside(_rows(bench), curves)}{findings}{profiles}"
    return card("kx-bench", body, "bench/card.css")


def _rows(bench: Bench) -> str:
    columns = words.columns(bench)
    head: list[str] = []
    rows: list[list[str]] = [[] for _ in bench.rows]
    for name, cells in columns.items():
        align = ' class="kx-left"' * (name in _LEFT)
        hint = f' title="{_HINTS[name]}"' if name in _HINTS else ""
        head.append(f"<th{align}{hint}>{escape(name.removesuffix(' ='))}</th>")
        for row, cell in zip(rows, map(escape, cells), strict=True):
            row.append(f"<td{align}>{f'<b>{cell}</b>' if name == 'median' else cell}</td>")
        if name == "median" and not bench.swept:
            head.append("<th></th>")
            longest = max(each.median for each in bench.rows)
            for row, each in zip(rows, bench.rows, strict=True):
                row.append(_bar(each.median / longest, plots.COLOURS[each.mode]))
    return table("".join(head), map("".join, rows))


def _profile(bench: Bench, profile: Profile) -> str:
    picture = image(profile.plot(), "The roofline", dpi=192) if plots.on_roofline(profile) else ""
    title = f'<p class="kx-bench-title">{escape(words.profile_title(bench, profile))}</p>'
    return title + _beside(_kernels(profile) + _lines(profile), picture)


def _kernels(profile: Profile) -> str:
    rows = []
    for rank, share in enumerate(words.kernel_shares(profile), 1):
        is_kernel = rank <= min(len(profile.kernels), words.MOST_KERNELS)
        name = f"<span>{share.name}</span>"
        if is_kernel:
            name = f'<code title="{escape(share.full_name)}">{escape(share.name)}</code>'
        colour = plots.COLOURS.get(share.bound, _GREY)
        rows.append(
            f'<td><span>{str(rank) * is_kernel}</span></td><td class="kx-left">{name}</td>'
            f'<td class="kx-left">{escape(share.place)}</td>{_time(share, profile, colour)}'
            f'<td class="kx-left">{share.bound}</td><td>{share.reached}</td>'
        )
    bounds = '<th class="kx-left">bound by</th><th>reached</th>' * bool(profile.peaks)
    head = '<th></th><th class="kx-left">kernel</th><th class="kx-left">from</th><th>time</th>'
    return table(f"{head}<th></th><th></th>{bounds}", rows, selects=False)


def _lines(profile: Profile) -> str:
    shares = words.line_shares(profile)
    if sum(bool(share.place) for share in shares) < 2:
        return ""
    rows = []
    for share in shares:
        text = clip(share.name, 64)
        name = _highlighted(text) if share.place else f"<span>{text}</span>"
        time = _time(share, profile, plots.COLOURS["compiled"])
        rows.append(f'<td><span>{share.place}</span></td><td class="kx-left">{name}</td>{time}')
    hint = "The operations that a kernel fuses share its time by their work"
    head = f'<th></th><th class="kx-left">line</th><th title="{hint}">time</th>'
    return table(f"{head}<th></th><th></th>", rows, selects=False)


def _highlighted(line: str) -> str:
    parts = pieces(line, source_spans([line])[0])
    spans = (f'<span class="kx-{kind}">{escape(text)}</span>' for kind, text in parts if text)
    return f"<code>{''.join(spans)}</code>"


def _time(share: Share, profile: Profile, colour: str) -> str:
    part = f"<td><span>{escape(percent(share.seconds, profile.total))}</span></td>"
    return f"<td>{duration(share.seconds)}</td>{part}{_bar(share.seconds / profile.total, colour)}"


def _bar(fraction: float, colour: str) -> str:
    bar = f'<div style="width:{fraction:.1%};background-color:{colour}"></div>'
    return f'<td class="kx-bench-bar">{bar}</td>'


def _beside(tables: str, picture: str) -> str:
    return f'<div class="kx-bench-beside"><div>{tables}</div>{picture}</div>'
