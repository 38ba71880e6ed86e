"""A Program is a cell, or a call of a function, in a form that a compiler can trace."""

import __future__

import ast
import builtins
import functools
import inspect
import keyword
import re
import traceback
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from IPython.core.getipython import get_ipython

from kernelext.cell import files, parsing, syntax, tracebacks
from kernelext.cell.text import CellText
from kernelext.support.errors import UsageError, at_line, unknown

# Code that calls one of these reaches names that its syntax tree doesn't show.
_REFLECTIVE = {"eval", "exec", "globals", "locals", "vars", "dir", "get_ipython", "__import__"}
# This stands for the notebook's namespace in a call such as `kernelext.trace(f, x)`.
_CALLS: dict[str, Any] = {"__name__": "__kernelext_call__", "__builtins__": builtins}


@dataclass
class Program:
    text: CellText
    filename: str
    body: list[ast.stmt]
    names: syntax.GlobalNames
    namespace: dict[str, Any]
    local: dict[str, Any] = field(default_factory=dict)  # the variables of a calling function
    callee: Callable[..., Any] | None = None  # the `f` of `kernelext.trace(f, x)`
    star_imports: types.CodeType | None = None  # the opening imports that no function may hold
    flags: int = 0  # for `compile`, from `__future__` imports

    @functools.cached_property
    def reflective(self) -> bool:
        return not _REFLECTIVE.isdisjoint(self.names.loaded)

    @functools.cached_property
    def reads(self) -> dict[str, int]:
        """Return the names that the cell may take from the notebook, each with its first line."""
        early = syntax.read_before_assigned(self.body)
        reads = {name: line for name, line in self.names.loaded.items() if name in early}
        return dict.fromkeys(filter(self.defines, self.words), self.text.first_line) | reads

    @property
    def words(self) -> list[str]:
        """Return every word of the cell if `eval` or a magic in it could use one as a name."""
        return re.findall(r"\w+", self.text.code) if self.reflective else []

    @property
    def undefined(self) -> list[str]:
        if self.star_imports:
            return []
        known = (self.names.stored, vars(builtins))
        return [n for n in self.reads if not self.defines(n) and all(n not in k for k in known)]

    def dropped_updates(
        self, inputs: Iterable[str], returns: Iterable[str], in_place: bool
    ) -> list[str]:
        """Describe each input that the cell assigns anew but doesn't return.

        A compiler drops the work for such a value, though the plain cell keeps it for its next run.
        """
        variables = {re.split(r"[.\[]", label)[0] for label in inputs}
        names = sorted(syntax.assigned_last(self.body, in_place) & variables - set(returns))
        return [f"the new `{name}`, which is no output (name it in `--returns`)" for name in names]

    def defines(self, name: str) -> bool:
        return name in self.local or name in self.namespace

    def lookup(self, name: str) -> Any:
        return self.local[name] if name in self.local else self.namespace[name]

    @syntax.at_any_depth()
    def for_inspection(
        self,
        returns: tuple[str, ...],
        helpers_use: set[str],
        container: Callable[[Any], Any] | None = None,
    ) -> types.FunctionType:
        """Return the cell as a function that returns `{label: output}` and binds locally.

        A variable stays global if one of the user's functions reads it, or if reading it is a
        NameError. If the cell ends in `a[i] = ...`, its output is `container(a)[i]`.
        """
        for name in returns:
            if name not in self.names.stored and name not in self.reads:
                raise unknown("variable", name, self.names.stored)
        assigned = set(self.names.stored) - set(self.local)
        shared = assigned & (helpers_use | self.names.declared | syntax.used_by_triton(self.body))
        shared |= assigned & syntax.classes(self.body)
        shared |= {name for name in assigned & set(self.reads) if not self.defines(name)}
        shared = assigned if self.reflective else shared
        parameters = [n for n in self.reads if n in self.local or n in assigned - shared]
        body = syntax.with_outputs(self.body, returns, bool(container))
        code = syntax.function_code(body, self.filename, parameters, shared, self.flags)
        closure = tuple(types.CellType(container) for _ in code.co_freevars)
        return types.FunctionType(code, self.namespace, closure=closure)

    @syntax.at_any_depth()
    def for_running(self) -> types.FunctionType:
        """Return a function that does just what the plain cell does, and returns its value."""
        parameters = [name for name in self.reads if name in self.local]
        shared = set(self.names.stored) - set(parameters)
        body = syntax.with_value(self.body)
        code = syntax.function_code(body, self.filename, parameters, shared, self.flags)
        return types.FunctionType(code, self.namespace)

    def execute(self) -> Any:
        """Run the code at the top level, as a plain cell runs, and return its value."""
        __tracebackhide__ = True
        if self.local:
            function = self.for_running()
            return function(*self.arguments(function))
        if self.star_imports:
            exec(self.star_imports, self.namespace)
        *first, last = self.body
        if not isinstance(last, ast.Expr):
            return self._evaluate(ast.Module(self.body, []), "exec")
        self._evaluate(ast.Module(first, []), "exec")
        return self._evaluate(ast.Expression(last.value), "eval")

    def only(self, statement: ast.stmt) -> "Program":
        """Return a Program of one of this one's statements, which runs at the top level."""
        return replace(self, body=[statement], local={})

    def _evaluate(self, tree: ast.Module | ast.Expression, mode: str) -> Any:
        __tracebackhide__ = True
        with syntax.at_any_depth():
            code = compile(tree, self.filename, mode, self.flags, dont_inherit=True)
        return eval(code.replace(co_name=syntax.FUNCTION_NAME), self.namespace)

    def arguments(self, function: types.FunctionType) -> list[Any]:
        """Return the arguments for a function made above, and run the cell's star imports."""
        if self.star_imports:
            exec(self.star_imports, self.namespace)
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        return [self.lookup(name) for name in names]

    def raise_name_error(self, name: str) -> None:
        """Have Python itself raise the NameError, from the line that reads the name."""
        nodes = (node for statement in self.body for node in ast.walk(statement))
        read = next(n for n in nodes if isinstance(n, ast.Name) and n.id == name)
        expression = ast.Expression(ast.copy_location(ast.Name(name, ast.Load()), read))
        eval(compile(expression, self.filename, "eval"), self.namespace)

    def line_of(self, error: BaseException) -> int | None:
        """Return the innermost line of this cell that an exception passed through."""
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == self.filename]
        return lines[-1] if lines else None

    def trim_traceback(self, error: BaseException) -> None:
        tracebacks.trim(error, self.filename)


def from_cell(
    text: CellText, namespace: dict[str, Any], local: Mapping[str, Any], traced: bool = True
) -> Program:
    """Parse a cell into a Program. `traced` says whether a compiler is going to trace it."""
    __tracebackhide__ = True
    shell: Any = get_ipython()
    shell = shell if shell is not None and shell.user_global_ns is namespace else None
    source = parsing.python_source(text, shell)
    filename = files.register(source)
    module = ast.parse(source, filename)
    prelude, body = parsing.split_prelude((shell.transform_ast(module) if shell else module).body)
    if not body:
        raise UsageError("There is no code here. Put JAX or PyTorch code after the magic.")
    if traced:
        with syntax.at_any_depth():
            body = parsing.without_time(body)
            parsing.refuse_untraceable(body)
    future = __future__.annotations.compiler_flag
    code = _as_module(prelude + body, filename, shell.compile.flags & future if shell else 0)
    flags, names = code.co_flags & future, syntax.global_names(code)
    if not local and (("*",) in code.co_consts or not _REFLECTIVE.isdisjoint(names.loaded)):
        with syntax.at_any_depth():
            body = parsing.on_globals(body, names.stored.keys() | namespace.keys())
        rewritten = syntax.global_names(_as_module(prelude + body, filename, flags))
        names = replace(rewritten, imported=names.imported)
    imports = _as_module(prelude, filename, flags) if prelude else None
    visible = {name: local[name] for name in names.loaded if name in local}
    return Program(text, filename, body, names, namespace, visible, None, imports, flags)


def _as_module(body: list[ast.stmt], filename: str, flags: int) -> types.CodeType:
    """Compile at the top level, where `return` and `yield` are errors, as in a plain cell."""
    __tracebackhide__ = True
    try:
        with syntax.at_any_depth():
            return compile(ast.Module(body, []), filename, "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        awaits = "'await' outside f|'async (for|with)' outside|asynchronous comp"
        if not re.match(awaits, error.msg):
            raise
        raise at_line(error.lineno, "a magic can't await. Do that in an earlier cell.") from None


def from_call(function: Callable[..., Any], args: tuple[Any, ...]) -> Program:
    """Make a Program of the cell `function(x, y)`, naming arguments as the function does."""
    if type(function).__name__ == "ExportedProgram":  # torch.export's runs only as a module
        function = function.module()  # type: ignore[attr-defined]
    if not callable(function):
        raise UsageError(f"Expected a function and its arguments, not {type(function).__name__}.")
    name = getattr(function, "__name__", "model" if hasattr(function, "forward") else "fn")
    name = name if name.isidentifier() and not keyword.iskeyword(name) else "fn"
    names = _parameter_names(getattr(function, "forward", function))[: len(args)]
    name += "_" * (name in names)
    local = {name: function, **dict(zip(names, args, strict=False))}
    if len(args) > len(names):
        local["args"] = args[len(names) :]
        names.append("*args")
    call = f"{name}({', '.join(names)})"
    program = from_cell(CellText(call, call, 1), _CALLS, local)
    program.callee = function
    return program


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in has no signature, so its arguments are args[0], args[1], ...
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name != "args"]
