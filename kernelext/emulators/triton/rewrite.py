"""This module rewrites a `@triton.jit` function as Python that means what it means to Triton.

Triton's own rewriter leaves `and`, `or` and `not` to Python, which is wrong for blocks, and writes
into the function's module.
"""

import __future__

import ast
import copy
import functools
import itertools
import textwrap
from collections.abc import Callable
from typing import Any

_RULES = "_kernelext_rules"
_NOTHING = ast.arguments([], [], None, [], [], None, [])


def _rule(name: str, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_RULES, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), arguments[0])


def _later(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(_NOTHING, node), node)


def _is_stuck(loop: ast.While) -> bool:
    """Say whether nothing in a loop can end it, once its condition has held."""
    tested, body = list(ast.walk(loop.test)), [n for each in loop.body for n in ast.walk(each)]
    targets = (n for n in body if isinstance(getattr(n, "ctx", None), ast.Store))
    assigned = {n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)}
    may_change = any(isinstance(n, ast.Call) or getattr(n, "id", None) in assigned for n in tested)
    return not (may_change or any(isinstance(n, ast.Return | ast.Break) for n in body))


class _Rewriter(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        match node:
            case ast.Compare(ops=[_, _, *_]):
                sides = itertools.pairwise([node.left, *node.comparators])
                pairs = zip(node.ops, sides, strict=True)
                tests = [ast.Compare(copy.deepcopy(a), [op], [b]) for op, (a, b) in pairs]
                both = ast.BoolOp(ast.And(), [ast.copy_location(each, node) for each in tests])
                return self.visit(ast.copy_location(both, node))
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr=name)) as call):
                self.generic_visit(node)
                call.func = _rule("ignored", call.func) if name.startswith("atomic_") else call.func
                return node
            case ast.While():
                is_stuck = ast.Constant(_is_stuck(node))
                self.generic_visit(node)
                turns = _rule("turns", _later(node.test), is_stuck)
                loop = ast.For(ast.Name("_kernelext_turn", ast.Store()), turns, node.body, [])
                return ast.copy_location(loop, node)
        self.generic_visit(node)
        match node:
            case ast.Assign():
                node.value = _rule("assigned", node.value)
            case ast.AnnAssign(value=ast.expr() as value):
                is_constant = "constexpr" in ast.unparse(node.annotation)
                node.value = _rule("constant" if is_constant else "assigned", value)
            case ast.Call():
                node.func = _rule("callee", node.func)
            case ast.If() | ast.IfExp():
                node.test = _rule("truth", node.test)
            case ast.Assert():
                claim = _rule("asserted", node.test, node.msg or ast.Constant(""))
                return ast.copy_location(ast.Expr(claim), node)
            case ast.Attribute(attr="value", ctx=ast.Load()):
                return _rule("value", node.value)
            case ast.UnaryOp(op=ast.Not()):
                return _rule("negated", node.operand)
            case ast.BoolOp():
                later = map(_later, node.values)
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
    scope = {name: rules.constant(value) for name, value in jit.get_capture_scope().items()}
    scope[_RULES] = rules
    exec(_code("".join(jit.raw_src), jit.fn.__code__.co_filename, jit.starting_line_number), scope)
    return scope[jit.fn.__name__]
