"""This module turns IPython's syntax into statements that mean the same inside a function."""

import ast
from collections.abc import Container, Iterator
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from kernelext.cell.syntax import expression_at, statements_at
from kernelext.cell.text import CellText, leading_blanks
from kernelext.support.errors import at_line

_BUILTINS = "__import__('builtins')"  # many notebooks have an `eval` of their own
_GLOBALS = f"{_BUILTINS}.globals()"
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_UNTRACEABLE = dict.fromkeys(
    ("trace", "jaxpr", "fx", "kernels", "lazy", "refs", "run_on", "check", "bench"),
    "can't be inside another magic that traces. Give it its own cell.",
) | {"timeit": "would trace this thousands of times, and time no kernel. Use %%bench."}


class _KeepingLines(TransformerManager):
    def do_one_token_transform(self, lines: list[str]) -> tuple[bool, list[str]]:
        """Pad with blank lines where IPython joins a magic's continued lines into one."""
        changed, new = super().do_one_token_transform(lines)
        if lost := len(lines) - len(new):
            after = next(n for n, line in enumerate(new) if line != lines[n]) + 1
            new = [*new[:after], *["\n"] * lost, *new[after:]]
        return changed, new


def python_source(text: CellText, shell: Any) -> str:
    """Return the code as plain Python with the editor's line numbers, transformed by the shell."""
    manager = _KeepingLines()
    if shell is not None:
        manager.cleanup_transforms = shell.input_transformers_cleanup
    source: str = manager.transform_cell(text.code)
    for transform in shell.input_transformers_post if shell is not None else ():
        source = "".join(transform(source.splitlines(keepends=True)))
    return "\n" * (text.first_line - 1 + leading_blanks(text.code)) + source


def split_prelude(body: list[ast.stmt]) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """Split off the opening imports, up to the last one that Python forbids in a function."""
    end = 0
    for count, statement in enumerate(body, 1):
        if isinstance(statement, ast.ImportFrom):
            end = count if _is_star(statement) or statement.module == "__future__" else end
        elif not isinstance(statement, ast.Import) and not (count == 1 and _is_string(statement)):
            break
    return body[:end], body[end:]


def without_time(body: list[ast.stmt]) -> list[ast.stmt]:
    """Unwrap `%time`, which would hide its statement from Dynamo and time only the tracing."""

    class Rewrite(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return node if isinstance(node, _FUNCTIONS) else super().visit(node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            return _timed(node.value) or node

        def visit_Assign(self, node: ast.Assign) -> ast.Assign:
            match _timed(node.value):
                case [ast.Expr(value)]:
                    node.value = value
            return node

    module: ast.Module = Rewrite().visit(ast.Module(body, []))
    return module.body


def refuse_untraceable(body: list[ast.stmt]) -> None:
    for node in _top_level(body):
        if (magic := _magic(node)) and magic[0] in _UNTRACEABLE:
            raise at_line(node.lineno, f"%{magic[0]} {_UNTRACEABLE[magic[0]]}")


def on_globals(body: list[ast.stmt], shadowed: Container[str]) -> list[ast.stmt]:
    """Make `locals()`, `exec`, magics and the like use the notebook's variables, as in a cell."""

    class Rewrite(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            has_scope = isinstance(node, _FUNCTIONS | _COMPREHENSIONS | ast.ClassDef)
            return node if has_scope else super().visit(node)

        def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
            if not _is_star(node):
                return node
            return statements_at(f"{_BUILTINS}.exec({ast.unparse(node)!r}, {_GLOBALS})", node)[0]

        def visit_Call(self, node: ast.Call) -> ast.AST:
            if _magic(node):
                return expression_at(f"{_BUILTINS}.eval({ast.unparse(node)!r}, {_GLOBALS})", node)
            self.generic_visit(node)
            match node:
                case ast.Call(ast.Name(name)) if name in shadowed:
                    pass
                case ast.Call(ast.Name("locals" | "vars"), [], []):
                    return expression_at(_GLOBALS, node)
                case ast.Call(ast.Name("dir"), [], []):
                    return expression_at(f"{_BUILTINS}.sorted({_GLOBALS})", node)
                case ast.Call(ast.Name("exec" | "eval"), [code], []):
                    node.args += [expression_at(_GLOBALS, node)] * (type(code) is not ast.Starred)
            return node

    return [Rewrite().visit(statement) for statement in body]


def _top_level(nodes: Any) -> Iterator[Any]:
    for node in nodes:
        if not isinstance(node, _FUNCTIONS):
            yield node
            yield from _top_level(ast.iter_child_nodes(node))


def _magic(node: ast.AST) -> list[Any]:
    """Return the name, line and any body of the magic that this node calls, or an empty list."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
            if method in ("run_line_magic", "run_cell_magic"):
                return [getattr(argument, "value", None) for argument in arguments]
    return []


def _timed(node: ast.expr) -> list[ast.stmt]:
    match _magic(node):
        case ["time", str(code)]:
            try:
                return statements_at(code, node)
            except SyntaxError:  # %time itself deals with flags, another magic or a mistake
                return []
    return []


def _is_star(statement: ast.ImportFrom) -> bool:
    return statement.names[0].name == "*"


def _is_string(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
