"""This module turns the locations in MLIR text, StableHLO's or a Pallas kernel's, into links."""

import functools
import re

from jax.interpreters import mlir

from kernelext.backends.jax import hooks
from kernelext.backends.jax.xla.program import Tags
from kernelext.model import Stage

_ALIAS = re.compile(r"(#loc\d*) = loc\((.*)\)$")
_LOCATION = re.compile(r' loc\((#loc\d*|unknown|"(?:[^"\\]|\\.)*"(?:\(#loc\d*\))?)\)')
_LONGEST_LINE = 2000  # a constant's data can run to megabytes


def static(text: str) -> str:
    """Work out the sizes that an exported function left open, as JAX does before it compiles."""
    if not ("call_exported" in text and re.search(r"tensor<[\dx]*\?", text)):
        return text
    with mlir.make_ir_context():
        module = hooks.refine_polymorphic_shapes(hooks.Module.parse(text))
        return str(module.operation.get_asm(enable_debug_info=True))


def read(text: str, tags: Tags) -> Stage:
    aliases: dict[str, str] = {}
    body = []
    for line in text.splitlines():
        if alias := _ALIAS.match(line):
            aliases[alias[1]] = alias[2]
        elif line:
            body.append(line)

    @functools.cache
    def scope(location: str) -> str:
        spelled = aliases.get(location, location)
        if "kx" in spelled:
            return spelled
        return next(filter(None, map(scope, re.findall(r"#loc\d*", spelled))), "")

    lines, links = [], {}
    for number, line in enumerate(body, 1):
        locations = _LOCATION.findall(line)
        if locations and (origins := tags.origins(scope(locations[-1]))):
            links[number] = origins
        line = _LOCATION.sub("", line)
        is_long = len(line) > _LONGEST_LINE
        lines.append(re.sub(r'dense<"0x\w+">', "dense<...>", line) if is_long else line)
    return Stage("stablehlo", "mlir", "\n".join(lines), links)
