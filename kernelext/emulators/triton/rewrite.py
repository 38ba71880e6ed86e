"""This module rewrites a `@triton.jit` function as Python that means what it means to Triton.

Triton's own rewriter leaves `and`, `or` and `not` to Python, which is wrong for blocks, and writes
into the function's module.
"""

import __future__

import ast
import functools
import textwrap
from collections.abc import Callable
from typing import Any

_RULES = "_kernelext_rules"


def _rule(name: str, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_RULES, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), arguments[0])


class _Rewriter(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        match node:
            case ast.Assign():
                node.value = _rule("assigned", node.value)
            case ast.AnnAssign(value=ast.expr() as value):
                is_constant = "constexpr" in ast.unparse(node.annotation)
                node.value = _rule("constant" if is_constant else "assigned", value)
            case ast.Call():
                node.func = _rule("callee", node.func)
            case ast.If() | ast.While() | ast.IfExp():
                node.test = _rule("truth", node.test)
            case ast.UnaryOp(op=ast.Not()):
                return _rule("negated", node.operand)
            case ast.BoolOp():
                nothing = ast.arguments([], [], None, [], [], None, [])
                later = [ast.copy_location(ast.Lambda(nothing, v), v) for v in node.values]
                return _rule("every" if isinstance(node.op, ast.And) else "some", *later)
        return node


@functools.lru_cache(maxsize=256)
def _code(source: str, filename: str, first_line: int) -> Any:
    tree: Any = ast.parse(textwrap.dedent(source))
    tree.body[0].decorator_list = []
    tree = ast.fix_missing_locations(_Rewriter().visit(tree))
    ast.increment_lineno(tree, first_line - 1)
    return compile(tree, filename, "exec", flags=__future__.annotations.compiler_flag)


def rewritten(jit: Any, rules: Any) -> Callable[..., Any]:
    """Return the function with each construct whose meaning differs made a call to `rules`."""
    scope = {**jit.get_capture_scope(), _RULES: rules}
    exec(_code("".join(jit.raw_src), jit.fn.__code__.co_filename, jit.starting_line_number), scope)
    return scope[jit.fn.__name__]
