"""This module saves a trace as one offline page, with the explorer and all that is computed."""

import base64
import hashlib
import json
from collections.abc import Iterator
from html import escape
from typing import Any

from kernelext.model import Kernel, Stages, Trace
from kernelext.saving import unsaved
from kernelext.support.errors import Unavailable
from kernelext.views.messages import pack
from kernelext.views.outputs import BUNDLE, NOT_BUILT
from kernelext.views.trace import payload
from kernelext.views.trace.modules import modules_payload
from kernelext.views.trace.opening import shown_targets
from kernelext.views.trace.passes import pass_payload
from kernelext.views.trace.static import static_html
from kernelext.views.trace.text import heading

_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{css}</style>
</head>
<body>
<main></main>
<div data-kx-static="page">{static}</div>
<script type="application/json" id="kx-saved">{saved}</script>
<script type="module">{script}</script>
</body>
</html>
"""
# The graph is laid out in a worker made from a blob, and the static view's colours are inline.
_POLICY = (
    "default-src 'none'; script-src 'sha256-{digest}'; worker-src blob:; "
    "style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
)
_NO_CELLS = (
    "A saved page can't make cells. Trace the cell in a notebook with -o t, and click Edit there "
    "or evaluate t.on({!r}).kernels[{}].cells()."
)
_ALL_STAGES = " To fill all the stages' tabs at once, evaluate [*t.on({!r}).stages.values()]."
_ALL_CODE = " For every kernel, evaluate [[*k.stages.values()] for k in t.on({!r}).kernels]."
_ALL_PASSES = " For every pass, evaluate [*t.on({!r}).passes.values()]."
_NO_PAGES = "A saved file has no operator pages. In a notebook, use %op."


def trace_page(trace: Trace, name: str) -> str:
    try:
        script, *sheets = (
            BUNDLE.with_name(file).read_text("utf-8")
            for file in ("export.js", "explorer.css", "export.css")
        )
    except FileNotFoundError:
        raise Unavailable(NOT_BUILT) from None
    return _PAGE.format(
        policy=_POLICY.format(digest=_base64(hashlib.sha256(script.encode()).digest())),
        title=escape(f"{name} · {heading(trace)} · kernelext"),
        css="".join(sheets),
        static=static_html(trace),
        saved=json.dumps(_saved(trace)).replace("<", r"\u003c"),
        script=script,
    )


def _saved(trace: Trace) -> dict[str, Any]:
    """Return what the page reads in place of a notebook's kernel: the TypeScript type `Saved`."""
    shown = {each.target: each for each in shown_targets(trace)}
    targets = {each.target: each for each in trace.reached.values()} | shown
    outcomes: dict[tuple[Any, ...], Any] = {
        **{(name,): unsaved.target(name) for name in trace.targets if name not in targets},
        **{("layout", label): unsaved.layout(label) for label in trace.layouts},
    }
    for name, each in targets.items():
        outcomes |= {(name, *path): outcome for path, outcome in _outcomes(each)}
        if name not in shown:  # a shown target is in the opening message
            outcomes[name,] = payload.target_payload(each)
    answers, refusals = {}, {"": "This wasn't computed when this file was saved."}
    refusals |= {"node": _NO_PAGES, "op": _NO_PAGES}
    for path, outcome in outcomes.items():
        key = json.dumps(path, separators=(",", ":"), ensure_ascii=False)  # as JSON.stringify does
        if isinstance(outcome, Unavailable):
            refusals[key] = str(outcome)
        else:
            answers[key] = _packed(outcome)
    first = _packed(payload.trace_payload(trace))
    return {"payload": first, "answers": answers, "refusals": _packed(refusals)}


def _outcomes(trace: Trace) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each request that the explorer may make of a target, with its answer or its error."""
    target = trace.target
    for name in trace.stages:
        if name not in trace.stages.computed:
            yield ("stages", name), _with(unsaved.stage(target, name), _ALL_STAGES, target)
    if not trace.has_kernels:
        yield ("kernels",), unsaved.kernels(target, trace.findings)
        yield ("modules",), unsaved.kernels(target, trace.findings)
    elif any(origin.modules for origin in trace.origins):
        yield ("modules",), modules_payload(trace.modules)
    for index, kernel in enumerate(trace.kernels if trace.has_kernels else ()):
        for path, reason in _lacking(kernel, target, index):
            yield ("kernels", index, *path), reason
    if not trace.has_kernel_graph:
        yield ("kernel graph",), unsaved.kernel_graph(target)
    elif not trace.has_kernels:  # the graph is drawn by matching it with them
        yield ("kernel graph",), unsaved.kernels(target, trace.findings)
    else:
        yield ("kernel graph",), payload.kernel_graph_payload(trace)
    costs = trace.ready_costs()
    yield ("costs",), payload.costs_payload(costs) if costs else unsaved.attribute(target, "costs")
    if not trace.ready_estimate():  # or else it is in the target's own message
        yield ("estimate",), unsaved.attribute(target, "estimate")
    passes = vars(trace).get("passes")
    no_passes = _with(unsaved.attribute(target, "passes"), _ALL_PASSES, target)
    yield ("passes",), no_passes if passes is None else list(passes)
    for name in passes or ():
        try:
            yield ("passes", name), pass_payload(_as_computed(trace), name)
        except Unavailable as reason:
            yield ("passes", name), _with(reason, _ALL_PASSES, target)


def _lacking(kernel: Kernel, target: str, index: int) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each part of a kernel that the page doesn't hold, and why."""
    for name in _uncomputed(kernel.stages):
        yield (name,), _with(unsaved.kernel_stage(target, index, name), _ALL_CODE, target)
    for name in ("config", "configs") * kernel.has_configs:
        if not kernel.ready(name):
            yield (name,), unsaved.tuning(target, index, name)
    for at, config in enumerate(kernel.ready("configs") or ()):
        for name in _uncomputed(config.stages):
            yield (
                ("configs", at, name),
                unsaved.kernel_stage(target, index, name, f".configs[{at}]"),
            )
    if kernel.is_editable:
        yield ("cells",), Unavailable(_NO_CELLS.format(target, index))


def _with(reason: Unavailable, advice: str, target: str) -> Unavailable:
    """Add how to get all such parts, so that the page needn't be saved again for each."""
    return Unavailable(f"{reason}{advice.format(target)}")


def _uncomputed(stages: Stages) -> list[str]:
    return [name for name in stages if name not in stages.computed]


def _as_computed(trace: Trace) -> Stages:
    """Return a trace's passes, of which those that nobody has looked at raise."""
    return unsaved.passes(trace.target, trace.passes, trace.passes.computed)


def _packed(value: Any) -> str:
    return _base64(pack(value))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
