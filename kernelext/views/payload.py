"""What the explorer is sent: the model's JSON form with highlighting and colours added."""

import gzip
import json
from typing import Any

from kernelext.model import Kernel, Place, Stage, Trace
from kernelext.model.wire import Json, kernel_json, stage_json, trace_json
from kernelext.views.colours import line_colours
from kernelext.views.highlight import Highlighter, source_spans
from kernelext.views.opening import opening_tab


def trace_payload(trace: Trace) -> Json:
    payload = {**trace_json(trace), "opens_on": opening_tab(trace)}
    colours = line_colours(trace)
    for index, source in enumerate(payload["sources"]):
        source["spans"] = source_spans(text for _, text in source["lines"])
        source["colours"] = [colours.get(Place(index, number)) for number, _ in source["lines"]]
    _highlight([*(payload["kernels"] or []), *payload["stages"].values()], Highlighter())
    return payload


def stage_payload(stage: Stage) -> Json:
    return _highlight([stage_json(stage)], Highlighter())[0]


def kernels_payload(kernels: tuple[Kernel, ...]) -> list[Json]:
    return _highlight([kernel_json(kernel) for kernel in kernels], Highlighter())


def pack(payload: Any) -> bytes:
    """Compiler output shrinks about tenfold, which counts when the kernel is far away."""
    text = json.dumps(payload, separators=(",", ":"))
    return gzip.compress(text.encode(), compresslevel=3, mtime=0)


def _highlight(listings: list[Json], highlighter: Highlighter) -> list[Json]:
    for listing in filter(None, listings):
        listing["spans"] = highlighter.spans(listing["language"], listing["text"].split("\n"))
        _highlight(list(listing.get("stages", {}).values()), highlighter)
    return listings
