"""This module turns preprocessed Metal into C++, line for line, and reads kernels' signatures."""

import difflib
import re
from dataclasses import dataclass
from typing import NamedTuple

from kernelext.emulators.fault import Fault

FILENAME = "kernel.metal"
MOST_BUFFERS = 31

_OF_THREAD = {"thread_position_in_grid", "thread_position_in_threadgroup"}
_OF_THREAD |= {"thread_index_in_threadgroup", "thread_index_in_simdgroup"}
_OF_THREAD |= {"simdgroup_index_in_threadgroup"}
_OF_GROUP = {"threadgroup_position_in_grid", "threadgroups_per_grid", "threads_per_grid"}
_OF_GROUP |= {"threads_per_threadgroup", "dispatch_threads_per_threadgroup"}
_OF_GROUP |= {"simdgroups_per_threadgroup", "threads_per_simdgroup", "thread_execution_width"}
_BY_AXIS = {name for name in _OF_THREAD | _OF_GROUP if not re.search("simd|index|width", name)}
_LANES = re.compile(r"\b(?:uint|ushort|unsigned)([23]?)\b")

_VERBATIM = r"""(?P<verbatim>^#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')"""
_ATTRIBUTE = r"\[\[(?:[^\[\]])*\]\]"
_KERNEL = re.compile(
    rf"(?P<before>(?:{_ATTRIBUTE}\s*)*)(?:\bkernel\b|\[\[\s*kernel\s*\]\])\s*"
    rf"(?P<after>(?:{_ATTRIBUTE}\s*)*)(?:void\s+|(?=\w+\s+\w+\s*<)\w+\s+|decltype\([^;]*?\)\s*)"
    r"(?P<name>\w+)\s*(?P<types><[^;{(]*>)?\s*(?P<next>[(;])"
)
_VARIABLES = r"\bthreadgroup\s+(?P<type>[\w:\s]+?(?:<[^;{}]*>)?)\s*\b(?P<names>{0}(?:,\s*{0})*);"
_FLOAT = (
    r"(?<![\w.])(?P<digits>(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+"
    r"|0[xX][\da-fA-F.]+[pP][-+]?\d+)"
)


class Parameter(NamedTuple):
    name: str
    source: int | str  # its buffer's index, or the built-in that it asks for
    type: str


@dataclass(frozen=True)
class Signature:
    name: str
    function: str  # in C++, with any template arguments
    parameters: tuple[Parameter, ...]
    lines: tuple[int, int]  # the first and last of its definition
    most_threads: int = 1024

    @property
    def buffers(self) -> list[Parameter | None]:
        """Return the buffers in the order that a call gives them, with None for a skipped index."""
        found = {p.source: p for p in self.parameters if isinstance(p.source, int)}
        return [found.get(index) for index in range(max(found, default=-1) + 1)]


def signatures(text: str) -> list[Signature]:
    """Find each `kernel void name`, and each instance of a template that has a `host_name`."""
    plain = re.sub(_VERBATIM, _blank, text, flags=re.MULTILINE)
    found, definitions = [], {}
    for match in _KERNEL.finditer(plain):
        name, attributes = match["name"], text[match.start() : match.start("name")]
        if match["next"] == "(":
            close = _closing(plain, match.end() - 1)
            if body := re.compile(rf"\s*(?:{_ATTRIBUTE}\s*)*\{{").match(plain, close + 1):
                lines = _line(text, match.start()), _line(text, _closing(plain, body.end() - 1))
                parameters = _parameters(plain[match.end() : close])
                most = re.search(r"max_total_threads_per_threadgroup\((\d+)\)", attributes)
                definitions[name] = (parameters, lines, int(most[1]) if most else 1024)
            elif not match["types"] and "host_name" not in attributes:
                continue  # a declaration
        host = re.search(r'host_name\(((?:\s*"\w*")+)\s*\)', attributes)
        is_template = plain[: match.start()].rstrip().endswith(">")
        if name in definitions and (host or not (is_template or match["types"])):
            called = re.sub(r'[\s"]', "", host[1]) if host else name
            found.append(Signature(called, name + (match["types"] or ""), *definitions[name]))
    return found


def signatures_as_written(source: str) -> list[Signature]:
    """Find the kernels without a preprocessor, so missing any that a macro defines."""
    pattern = r"""("(?:\\.|[^"\\\n])*")|//.*|/\*[\s\S]*?\*/|^[ \t]*#(?:.*\\\n)*.*"""
    text = re.sub(pattern, lambda match: match[1] or _blank(match), source, flags=re.MULTILINE)
    return signatures(f'# 1 "{FILENAME}"\n{text}')


def to_cpp(text: str, kernels: list[Signature]) -> str:
    for at, kernel in enumerate(kernels):
        _refuse_unfit(kernel, kernels[:at])
    # `.rgb` is a swizzle, unless it is a member of some struct.
    bodies = " ".join(re.findall(r"\b(?:struct|class|union)\b[^;{()]*\{([^{}]*)", text))
    members = set(re.findall(r"[\w>*&,]\s+(\w+)\s*(?=[;,\[=(])", bodies))

    def swizzle(match: re.Match[str]) -> str:
        if match["lanes"] in members:
            return match[0]
        lanes = ", ".join(str("xyzwrgba".index(letter) % 4) for letter in match["lanes"])
        kind = "Read" if match["assigned"] is None else "Write"
        return f"{'[0]' * (match['dot'] == '->')}[emu::{kind}<{lanes}>()]"

    rules = {
        _ATTRIBUTE: _blank,
        _VARIABLES.replace("{0}", r"\w+\s*(?:\[[^;]*?\]\s*)*"): _threadgroup_variables,
        rf"{_FLOAT}(?P<suffix>[fFhH]|bf|BF)?(?![\w.])": _literal,
        r"(?P<dot>\.|->)(?P<lanes>[xyzw]{2,4}|[rgba]{2,4})\b(?!\s*\()"
        r"(?=\s*(?P<assigned>(?:[-+*/%&|^]|<<|>>)?=(?!=))|)": swizzle,
        r"\b(?:kernel|device|thread|threadgroup|constant(?=\s+constexpr))\b": _blank,
        r"\bconst\s+constant\b|\bconstant(?:\s+const)?\b": lambda m: "const" + _blank(m)[5:],
    }
    for pattern, rule in rules.items():
        either = re.compile(f"{_VERBATIM}|{pattern}", re.MULTILINE)
        text = either.sub(lambda m, rule=rule: m["verbatim"] or rule(m), text)  # type: ignore[misc]
    # If a brace is missing, add no entry points, or the compiler would blame them.
    plain = re.sub(_VERBATIM, "", text, flags=re.MULTILINE)
    entries = map(_entry, kernels) if plain.count("{") == plain.count("}") else ()
    return "\n".join([text.rstrip(), *entries, ""])


def array_at(cpp: str, line: int, column: int) -> str | None:
    """Name a subscript's array. Clang gives the name's column, and g++ the closing bracket's."""
    rows = (
        row
        for start, rows in re.findall(rf'(?m)^# (\d+) "{FILENAME}"\n((?:(?!# ).*\n)*)', cpp)
        for number, row in enumerate(rows.split("\n"), int(start))
        if number == line and row.strip()
    )
    row = next(rows, "")
    if not row.startswith("]", column - 1):
        name = re.match(r"(\w+)\s*\[", row[column - 1 :])
        return name and name[1]
    before, count = row[:column], 1
    while count:
        before, count = re.subn(r"\s*\[[^\[\]]*\]", "", before)
    name = re.search(r"\w+$", before)
    return name and name[0]


def _blank(match: re.Match[str]) -> str:
    return re.sub(r".", " ", match[0])


def _literal(match: re.Match[str]) -> str:
    """Rewrite a float literal for C++, since Metal reads `0.1` as a float and not a double."""
    kind = {"h": "half", "bf": "bfloat"}.get((match["suffix"] or "").lower())
    return f"{kind}({match['digits']}f)" if kind else f"{match['digits']}f"


def _threadgroup_variables(match: re.Match[str]) -> str:
    kind = " ".join(match["type"].split())
    declarators = (re.match(r"(\w+)(.*)", " ".join(d.split())) for d in _split(match["names"]))
    template = 'auto& [{0}] = emu::threadgroup_variable<{kind}{1}>("{0}", [] {{}});'
    declared = (template.format(*d.groups(), kind=kind) for d in declarators if d)
    return " ".join(declared) + "\n" * match[0].count("\n")


def _refuse_unfit(kernel: Signature, earlier: list[Signature]) -> None:
    def fault(kind: str, message: str) -> Fault:
        return Fault(kind, message, kernel.lines[0], kernel.name)

    if any(other.name == kernel.name for other in earlier):
        raise fault("invalid", f"There is already a kernel named `{kernel.name}`.")
    for name, source, kind in kernel.parameters:
        if source == "threadgroup" or "threadgroup" in kind.split():
            advice = f"Declare `{name}` in the kernel."
            raise fault("invalid", f"torch can't size a threadgroup argument. {advice}")
        if source == "buffer":
            raise fault("unsupported", f"The emulator needs a plain number as `{name}`'s buffer.")
        if isinstance(source, str) and source not in _OF_THREAD | _OF_GROUP:
            near = difflib.get_close_matches(source, ["buffer", *_OF_THREAD, *_OF_GROUP], n=1)
            hint = "".join(f" Did you mean {each!r}?" for each in near)
            message = f"The emulator doesn't know [[{source}]], on `{name}`.{hint}"
            raise fault("unsupported", message)
    types = [(p.name, _LANES.search(p.type)) for p in kernel.parameters if p.source in _BY_AXIS]
    if len(lanes := {match[1]: f"`{match[0]} {name}`" for name, match in types if match}) > 1:
        mixed = " and ".join(lanes.values())
        rule = "Metal needs them all to be scalars, or all to be vectors of one length."
        raise fault("invalid", f"The positions and sizes {mixed} differ in their axes. {rule}")
    if (count := len(kernel.buffers)) > MOST_BUFFERS:
        message = f"It takes {count} buffers, past Metal's {MOST_BUFFERS}-buffer limit."
        raise fault("invalid", message)
    indices = [p.source for p in kernel.parameters if isinstance(p.source, int)]
    if len(set(indices)) < len(indices):
        raise fault("invalid", f"Two arguments have [[buffer({max(indices, key=indices.count)})]].")


def _entry(kernel: Signature) -> str:
    arguments = [
        f", emu::Buffer{{b[{source}]}}"
        if isinstance(source, int)
        else f", emu::Position{{{'t' if source in _OF_THREAD else 'g'}.{source}}}"
        for _, source, _ in kernel.parameters
    ]
    names = "void* const* b, const emu::Thread& t, const emu::Group& g"
    unchecked = 'no_sanitize("thread", "alignment")'
    exported = f'extern "C" __attribute__((visibility("default"), {unchecked}))'
    return (
        f'# {kernel.lines[0]} "{FILENAME}"\n'
        f"{exported} void emu_run_{kernel.name}({names}) "
        f"{{ emu::call(&::{kernel.function}{''.join(arguments)}); }} "
        f"{exported} const emu::Parameter* emu_describe_{kernel.name}() "
        f"{{ return emu::describe(&::{kernel.function}); }}"
    )


def _parameters(text: str) -> tuple[Parameter, ...]:
    found: list[tuple[str, int | str | None, str]] = []
    for parameter in _split(text) if text.strip() not in ("", "void") else ():
        attribute = re.search(r"\[\[\s*(?!maybe_unused)(\w+)\s*(?:\(\s*(\d+)u?\s*\))?", parameter)
        bare = " ".join(re.sub(_ATTRIBUTE, "", parameter).split())
        parts = re.fullmatch(r"(.*[ *&>])(\w+)\W*(?:\[.*\])?", bare)
        kind, name = (parts[1].strip(), parts[2]) if parts else (bare, "_")
        source = attribute[1] if attribute else None
        index = attribute[2] if attribute and source == "buffer" else None
        found.append((name, int(index) if index else source, kind))
    taken = {source for _, source, _ in found}
    free = (index for index in range(len(found) + len(taken)) if index not in taken)
    return tuple(Parameter(n, next(free) if s is None else s, kind) for n, s, kind in found)


def _split(text: str) -> list[str]:
    """Split text at the commas that are outside any brackets."""
    parts, depth, angles = [""], 0, 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        angles += 0 if depth else (character == "<") - (character == ">")
        if character == "," and not depth and not angles:
            parts.append("")
        else:
            parts[-1] += character
    return parts


def _closing(text: str, opening: int) -> int:
    """Find the matching bracket, or else the end, leaving the compiler to report the error."""
    depth = 0
    for match in re.compile(r"[()]" if text[opening] == "(" else "[{}]").finditer(text, opening):
        depth += 1 if match[0] in "({" else -1
        if not depth:
            return match.start()
    return len(text) - 1


def _line(text: str, offset: int) -> int:
    """Return the Metal line at this offset or, inside a header, the line that includes it."""
    *_, marker = re.compile(rf'^# (\d+) "{FILENAME}"', re.MULTILINE).finditer(text, 0, offset)
    header = text.find("\n# ", marker.end(), offset)
    end = offset if header < 0 else header + 1
    return int(marker[1]) + text.count("\n", marker.end(), end) - 1
