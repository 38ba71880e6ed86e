"""This module highlights code with Pygments, giving one short string of "spans" for each line.

A line's spans read like "3k1_4f": three characters of keyword, one plain, four of a function's
name. What follows the last span is plain.
"""

import re
import string
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby
from typing import Any

from pygments.lexer import Lexer, RegexLexer, bygroups
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, Operator, String, Text

from kernelext.model.stage import Listing
from kernelext.support.caches import Recent

BUDGET = 500_000  # characters lexed for one message, a few seconds' work; the rest stay plain
_LONGEST_LINE = 600
_lexed: Recent[str] = Recent(4096)  # a result's static view and its widget have the same lines
# Lines that are equal after these translations are highlighted alike.
_ZEROS = str.maketrans("123456789", "0" * 9)
# A jaxpr names its variables a, b, c. Letters matter only in a line that matches `_JAXPR_WORDS`.
_ZEROS_AND_AS = _ZEROS | str.maketrans(string.ascii_lowercase, "a" * 26)
_JAXPR_WORDS = re.compile(r"(?:lambda|let|inf?)\b|\d[exf]")
_MLIR = re.compile(r"^\s*(module\b.*\{|%\w+ = )", re.MULTILINE)

_STRING = (r'"[^"\n]*"', String)
_NUMBER = (r"-?(?:0[xf][\da-fA-F]+|\d+\.?\d*(?:e[+-]?\d+)?|inf\b)", Number)
_REST = [(r"[%\w][\w.-]*[ ,]*", Text), (r"[\s()\[\]{},]+|.", Text)]

# Pygments' rules for the languages that it has no lexer for. `_REST` follows each list.
_RULES: dict[str, list[Any]] = {
    "jaxpr": [
        (r"(= )([a-z_][\w-]*)", bygroups(Text, Name.Function)),
        (r"(?:lambda|let|in)\b", Keyword),
        (r"(:)(\w+(?:<\w+>)?\[[^\]]*\])", bygroups(Text, Keyword.Type)),
        (r"#.*", Comment),
        _NUMBER,
    ],
    "hlo": [
        (r"(?:HloModule|ENTRY|ROOT)\b", Keyword),
        (r"(\w+\[[^\]]*\])(\{[^}]*\})?", bygroups(Keyword.Type, Comment)),
        (r"[a-z][\w-]*(?=\()", Name.Function),
        (r"(?:metadata|backend_config)=.*|/\*.*?\*/|//.*", Comment),
        _STRING,
        _NUMBER,
    ],
    "mlir": [
        (r"//.*|loc\(.*", Comment),
        (r"(?:module|func\.func|return|public|private|attributes)\b", Keyword),
        (r"(?:tensor|memref|vector|!\w[\w.]*)<[^>]*>+|(?:bf|[fi])\d+\b", Keyword.Type),
        (r"[a-z_]+\.[\w.]+|@[\w.]+|call\b", Name.Function),
        _STRING,
        _NUMBER,
    ],
    "sass": [  # an optional predicate, a mnemonic, then registers
        (r"/\*.*?\*/|//.*|; .*", Comment),
        (r"\.\w+|@!?U?P\w+", Keyword),
        (r"(?:U?[RP]\d+|U?RZ|PT|[vsa]\d+)\b|[vsa]\[[\d:]+\]", Keyword.Type),
        (r"[A-Z][\w.]+|[a-z]+_\w+", Name.Function),
        _NUMBER,
    ],
    "table": [  # the values that are saved for a backward pass
        (r"#.*", Comment),
        (r"█+", Name.Function),
        (r"\s\w+\[\S*\]\s", Keyword.Type),
    ],
    "lazy": [  # lazy tensors' IR, and TorchScript's
        (r"#.*", Comment),
        (r"(?:IR|graph|return|ROOT)\b", Keyword),
        (r"\w+::\w+", Name.Function),
        (r"[A-Z]\w+(?:\[[\d,]*\])?|(?:int|float|bool)\b", Keyword.Type),
        _STRING,
        _NUMBER,
    ],
}
_RULES["amdgcn"] = _RULES["sass"]
# Pygments' own name for each of the other languages.
_BORROWED = {name: name for name in ("python", "cpp", "llvm", "ptx")}
_BORROWED |= {"triton": "python", "metal": "cpp", "asm": "gas"}
_STYLES = [
    (Keyword.Type, "t"),
    (Name.Builtin, "t"),
    (Keyword, "k"),
    (Operator.Word, "k"),
    (Name.Function, "f"),
    (Name.Class, "f"),
    (Name.Decorator, "f"),
    (String, "s"),
    (Number, "n"),
    (Comment, "c"),
]


class Highlighter:
    """A Highlighter takes generated code a line at a time, and lexes similar lines only once.

    Compilers repeat a few lines with different numbers in them, so this is many times faster
    than lexing a listing whole.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], str] = {}
        self._budget = BUDGET

    def spans(self, language: str, lines: Iterable[str]) -> list[str]:
        return [self._line(language, line[:_LONGEST_LINE]) for line in lines]

    def _line(self, language: str, line: str) -> str:
        if language == "library":  # the call as its compiler wrote it: XLA's HLO, Inductor's Python
            language = "hlo" if "%" in line else "python"
        names_only = language == "jaxpr" and not _JAXPR_WORDS.search(line)
        shape = (language, line.translate(_ZEROS_AND_AS if names_only else _ZEROS))
        if shape not in self._known and self._budget > 0:
            self._budget -= len(line)
            self._known[shape] = _line_spans(language, line)
        return self._known.get(shape, "")


def language_of(listing: Listing) -> str:
    """Return the language to highlight a listing as. Pallas's kernels are MLIR, not Python."""
    pallas = listing.language in ("triton", "mosaic") and _MLIR.search(listing.text)
    return "mlir" if pallas else listing.language


def source_spans(lines: Iterable[str]) -> list[str]:
    """Return the spans of the user's Python. It is lexed whole, since strings can span lines."""
    lines = list(lines)
    styles = _styles("python", "\n".join(lines))
    spans, start = [], 0
    for line in lines:
        spans.append(_encode(styles[start : start + len(line)]))
        start += len(line) + 1
    return spans


def pieces(line: str, spans: str) -> Iterator[tuple[str, str]]:
    """Cut a line into (style, text) by its spans."""
    start = 0
    for length, style in re.findall(r"(\d+)(\D)", spans):
        yield style, line[start : (start := start + int(length))]
    yield "_", line[start:]


def _line_spans(language: str, line: str) -> str:
    return _lexed.get((language, line), lambda: _encode(_styles(language, line)))


def _styles(language: str, text: str) -> str:
    """Return one style letter for each character of the text."""
    if (lexer := _lexer(language)) is None:
        return ""
    text += "\n"
    styles = "".join(
        ("f" if token is Name and text.startswith("(", at + len(value)) else _style(token))
        * len(value)
        for at, token, value in lexer.get_tokens_unprocessed(text)
    )
    return styles[: len(text) - 1]


def _encode(styles: str) -> str:
    return "".join(f"{len(list(run))}{style}" for style, run in groupby(styles.rstrip("_")))


@cache
def _style(token: Any) -> str:
    return next((style for family, style in _STYLES if token in family), "_")


@cache
def _lexer(language: str) -> Lexer | None:
    if language in _RULES:
        return type(language, (RegexLexer,), {"tokens": {"root": [*_RULES[language], *_REST]}})()
    return get_lexer_by_name(_BORROWED[language]) if language in _BORROWED else None
