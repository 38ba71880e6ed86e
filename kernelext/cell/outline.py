"""This module reads a file's structure: the function and the call at a line, and what to show."""

import ast
import functools
import itertools
import linecache
from collections.abc import Iterable, Iterator

from kernelext.cell import files
from kernelext.support.caches import Recent

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_DEFINITIONS = _FUNCTIONS | ast.ClassDef


class Outline:
    def __init__(self, lines: tuple[str, ...]) -> None:
        self.lines = lines
        try:
            self._body = ast.parse("".join(lines)).body
        except SyntaxError:  # the file was edited after it was imported
            self._body = []
        self.around = functools.cache(self._around)

    def _around(self, line: int) -> tuple[ast.stmt, ...]:
        """Return the statements that hold a line, outermost first."""
        found: list[ast.stmt] = []
        inner: Iterable[ast.stmt] = self._body
        while statement := next((each for each in inner if line in files.span(each)), None):
            found.append(statement)
            inner = _children(statement)
        return tuple(found)

    def is_forward(self, line: int) -> bool:
        """Say whether a line is in the method by which a public class is called."""
        names = [each.name for each in self.around(line) if isinstance(each, _DEFINITIONS)]
        pairs = itertools.pairwise(names)
        return any(inner in ("forward", "__call__") and outer[0] != "_" for outer, inner in pairs)

    def calls(self, line: int) -> Iterator[ast.Call]:
        """Yield the calls in the innermost statement at a line."""
        for statement in self.around(line)[-1:]:
            parts = (each for each in ast.iter_child_nodes(statement) if not _is_block(each))
            yield from (n for part in parts for n in ast.walk(part) if isinstance(n, ast.Call))

    def only_hands_on(self, line: int) -> bool:
        """Say whether a line passes on `*args, **kwargs`, as a decorator's wrapper does."""
        own = (each.args.vararg for each in self.around(line) if isinstance(each, _FUNCTIONS))
        starred = {"*args", *(f"*{each.arg}" for each in own if each)}
        return any(
            any(isinstance(x, ast.Starred) and ast.unparse(x) in starred for x in call.args)
            and any(each.arg is None for each in call.keywords)
            for call in self.calls(line)
        )

    def definitions(self, linked: set[int]) -> dict[int, str]:
        """Return the whole of each definition that holds one of these lines."""
        spans = _spans(self._body, linked) if self._body else [sorted(linked)]
        return {n: self._text(n) for span in spans for n in span if n <= len(self.lines)}

    def statements(self, linked: set[int]) -> dict[int, str]:
        """Return only the statements at these lines, under the headings that they are in."""
        shown: dict[int, str] = {}
        for line in linked:
            for each in self.around(line):
                span = range(each.lineno, files.span(each).stop)
                if first := next(_children(each), None):
                    span = range(each.lineno, max(files.span(first).start, each.lineno + 1))
                texts = {n: self._text(n) for n in span}
                texts = {n: t for n, t in texts.items() if t.strip()[:1] not in ("", "#")}
                if isinstance(each, _FUNCTIONS) and len(texts) > 1:  # it may take fifty lines
                    texts = {each.lineno: f"{texts[each.lineno].partition('(')[0]}(…):"}
                shown |= texts | self._branch(each, line)
        return dict(sorted(shown.items()))

    def _branch(self, statement: ast.stmt, line: int) -> dict[int, str]:
        """Return the `else:` or the like that a line is under, lest it seem to be under `if`."""
        above = range(line - 1, statement.lineno, -1)
        indent = " " * statement.col_offset
        words = tuple(f"{indent}{word}" for word in ("else:", "except", "finally:"))
        number = next((n for n in above if self.lines[n - 1].startswith(words)), None)
        return {number: self._text(number)} if number and next(_children(statement), None) else {}

    def _text(self, line: int) -> str:
        return self.lines[line - 1].rstrip("\r\n")


def of(filename: str) -> Outline:
    lines = linecache.getlines(filename)
    # linecache makes a new list when it reads again. Keeping the list keeps its id from reuse.
    return _known.get(id(lines), lambda: (lines, Outline(tuple(lines))))[1]


_known: Recent[tuple[list[str], Outline]] = Recent(64)


def _is_block(node: ast.AST) -> bool:
    return isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case)


def _children(node: ast.AST) -> Iterator[ast.stmt]:
    for child in filter(_is_block, ast.iter_child_nodes(node)):
        yield from [child] if isinstance(child, ast.stmt) else _children(child)


def _spans(statements: Iterable[ast.stmt], linked: set[int]) -> Iterator[Iterable[int]]:
    for statement in statements:
        inside = linked.intersection(files.span(statement))
        nested = [s for s in getattr(statement, "body", []) if isinstance(s, _DEFINITIONS)]
        if inside and inside <= {line for definition in nested for line in files.span(definition)}:
            yield [statement.lineno]  # the class's or function's heading
            yield from _spans(nested, inside)
        elif inside:
            yield files.span(statement)
