"""This module defines `%irdiff`, which compares two traces."""

import ast
import re
from pathlib import Path
from typing import Any

from IPython.core.magic import line_magic, magics_class
from IPython.core.magic_arguments import argument

from kernelext.magics.base import BIND, TEXT, Base, Scope, takes_code
from kernelext.magics.flags import parsed
from kernelext.support.errors import UsageError, unknown
from kernelext.views.ticker import progress_line

_PATH = re.compile(r"""[^\s'"]+\.(json|html)""", re.IGNORECASE)
_LAST_FLAGS = re.compile(r"(\s+(--text|--no-kernels|(-o|--stage)[ =]\s*\w+))+$")


@magics_class
class DiffMagics(Base):
    @line_magic
    @takes_code(
        argument(
            "--stage",
            metavar="NAME",
            help="Compare this stage, not the first. It may be a Triton kernel's, such as sass.",
        ),
        argument(
            "--no-kernels",
            dest="kernels",
            action="store_false",
            help="Generate nothing: compare kernels only if both traces have them already.",
        ),
        BIND,
        TEXT,
    )
    def irdiff(self, line: str, local_ns: Scope = None) -> Any:
        """Compare two traces: their operations, kernels, FLOPs, bytes and measured time.

        Each is a trace, the result of %%bench or %%metal, or a saved .json file. Renaming a
        variable or reordering independent statements doesn't count as a difference.

        Examples::

            %irdiff before after

            %irdiff t t.on("h100")

            %irdiff --stage sass before after

            %irdiff --stage hlo monday.json runs[-1]
        """
        __tracebackhide__ = True
        from kernelext.analysis.diff import irdiff

        line = line.rstrip("; ")
        options, code = self._flags("irdiff", line, has_code=True)
        early, code = line.strip().removesuffix(code), _without_comment(code)
        if late := _LAST_FLAGS.search(code):
            code = code[: late.start()]
            options = self._flags("irdiff", early.removesuffix("-- ") + late[0], has_code=False)[0]
        if stray := re.search(r"\s(--[a-z][\w-]*)", re.sub(r"""'[^']*'|"[^"]*\"""", "", code)):
            self._flags("irdiff", stray[1], has_code=False)
            raise UsageError(f"Flags come first: %irdiff {stray[1]} A B")
        names = {**self.shell.user_global_ns, **(local_ns or {})}
        both = _split(code)
        with progress_line():
            values = [_value(each, names) for each in both]
            labels = [
                Path(value).name if isinstance(value, str | Path) else typed
                for value, typed in zip(values, both, strict=True)
            ]
            labels = labels if labels[0] != labels[1] else list(both)
            diff = irdiff(*values, labels=labels, **self._keywords(options))
        return self._bind(options, diff)


def _without_comment(code: str) -> str:
    outside = re.match(r"""(?:'[^']*'|"[^"]*"|(?<=\S)#|[^#])*""", code)
    return outside[0].rstrip() if outside else code


def _split(code: str) -> tuple[str, str]:
    """Split the code at the first gap that leaves an expression or a path on each side."""
    for gap in re.finditer(r"\s*,\s*|\s+", code):
        both = code[: gap.start()], code[gap.end() :]
        if all(_PATH.fullmatch(each) or _expression(each) for each in both):
            return both
    raise UsageError("%irdiff needs two traces or saved files: %irdiff before after")


def _expression(code: str) -> ast.Expression | None:
    tree = parsed(code, "eval")
    return None if tree is None or isinstance(tree.body, ast.Tuple) else tree


def _value(code: str, names: dict[str, Any]) -> Any:
    """Return the value of one of the two arguments, or its Path if it names a file."""
    __tracebackhide__ = True
    tree = _expression(code)
    # `run.json` could be an attribute, if there is such a variable and no such file.
    holder = names.get(code.rpartition(".")[0])
    if tree is None or (
        _PATH.fullmatch(code) and (Path(code).exists() or not hasattr(holder, "json"))
    ):
        return Path(code).expanduser()
    try:
        return eval(compile(tree, "<irdiff>", "eval"), names)
    except NameError as error:
        if not error.name or error.name not in code:
            raise
        raise unknown("variable", error.name, (n for n in names if n[0] != "_")) from None
    except (AttributeError, LookupError) as error:
        raise UsageError(f"`{code}` raised {type(error).__name__}: {error}") from None
