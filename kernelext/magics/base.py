"""This module holds what the magics share: common flags, and reading a magic's line and cell."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.magic import Magics, needs_local_scope, no_var_expand, output_can_be_silenced
from IPython.core.magic_arguments import argument, magic_arguments

from kernelext.cell import text
from kernelext.cell.program import Program, from_cell
from kernelext.features.dashboard.history import history
from kernelext.magics import flags, stacking
from kernelext.support.errors import UsageError
from kernelext.support.interrupts import interrupted_safely
from kernelext.views.ticker import progress_line

Decorator = Callable[[Any], Any]
Scope = dict[str, Any] | None

BIND = argument("-o", metavar="NAME", help="Also bind the result to NAME.")
TEXT = argument("--text", action="store_true", help="Display plain text.")
ON = argument(
    "--on", metavar="NAME", help="Do the work on the ipyparallel engine of which NAME is a view."
)
_UNRECORDED = ("devices", "dashboard")  # kept out of the history: the dashboard shows both
_transform = functools.partial(argument, dest="transforms", default=[])  # one list keeps the order
OUTPUTS = (
    argument(
        "--returns",
        metavar="NAME,...",
        action="append",
        default=[],
        help="Use these variables as the outputs, in place of the last expression.",
    ),
    _transform(
        "--grad",
        action="append_const",
        const="grad",
        help="Differentiate the sum of the floating outputs.",
    ),
    _transform(
        "--jvp",
        action="append_const",
        const="jvp",
        help="Differentiate in forward mode, with tangents of ones.",
    ),
    _transform(
        "--vmap",
        metavar="NAME[:AXIS],...",
        action="append",
        type="vmap {}".format,
        help="Map the cell over that input's axis. --grad, --jvp and --vmap apply left to right.",
    ),
    argument(
        "--wrt",
        metavar="NAME,...",
        action="append",
        default=[],
        help="Differentiate for these inputs only. Without --jvp it implies --grad.",
    ),
)


def takes_code(*options: Decorator) -> Decorator:
    """Declare a magic's flags, and have IPython pass it its code as typed, with any locals."""

    def decorate(method: Any) -> Any:
        method = interrupted_safely(stacking.stackable(method))
        for option in reversed(options):
            method = option(method)
        return no_var_expand(needs_local_scope(magic_arguments()(method)))

    return decorate


def takes_no_code(*options: Decorator) -> Decorator:
    """Declare a line magic that takes only these flags, and those that every magic has."""

    def decorate(method: Any) -> Any:
        method = interrupted_safely(method)
        every: list[Decorator] = [TEXT, BIND, *options]
        for option in every:
            method = option(method)
        return output_can_be_silenced(magic_arguments()(method))

    return decorate


def runs_feature(*options: Decorator) -> Decorator:
    """Make an empty method into a magic that runs the function in `FEATURES` of the same name."""

    def decorate(declared: Any) -> Any:
        def magic(self: Base, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
            __tracebackhide__ = True
            from kernelext.features.flags import FEATURES

            asked, program = self._read(declared.__name__, line, cell, local_ns)
            with progress_line(), self._preview(asked, cell):
                result = FEATURES[declared.__name__](program, **self._keywords(asked))
            return self._bind(asked, result)

        return takes_code(*OUTPUTS, *options, BIND, TEXT)(functools.wraps(declared)(magic))

    return decorate


class Base(Magics):
    """Each class of magics inherits these methods, which read flags and code and bind results."""

    shell: Any
    _typed = ""

    def remember(self, info: Any) -> None:
        """Keep the cell as it was typed, since IPython strips it before a magic sees it."""
        nested = not info.store_history and self.shell.displayhook.exec_result is not None
        last = text.split_lines(info.raw_cell)[-1]
        # `%%capture` runs its body as a nested cell, which must not replace the whole.
        if not (nested and self._typed.rstrip().endswith(last)):
            self._typed = info.raw_cell

    def _flags(
        self, name: str, line: str, has_code: bool, local_ns: Scope = None
    ) -> tuple[argparse.Namespace, str]:
        """Return the flags on a magic's line, and the code that follows them."""
        options, code = flags.parse(getattr(self, name).parser, line, has_code)
        options.magic = name
        if options.o is not None and not options.o.isidentifier():
            raise UsageError(f"-o needs a variable's name, not {options.o!r}.")
        if getattr(options, "on", None) is not None:
            options.on = self._view(options.on, local_ns or {})
        return options, code

    def _view(self, name: str, local: dict[str, Any]) -> Any:
        """Return the value of the variable that `--on` names."""
        if (view := local.get(name, self.shell.user_ns.get(name))) is None:
            raise UsageError(
                f"--on needs a variable that holds a view of an engine, and `{name}` isn't one. "
                "Make one in an earlier cell, as in `gpu = ipp.Client()[0]`."
            )
        return view

    def _read(
        self, name: str, line: str, cell: str | None, local_ns: Scope
    ) -> tuple[argparse.Namespace, Program]:
        """Return a magic's flags, and its code as a Program."""
        __tracebackhide__ = True
        options, code = self._flags(name, line, cell is None, local_ns)
        plain = name in ("recompiles", "triton") or (name == "run_on" and options.eager)
        program = self._program(self._locate(name, line, cell, code), local_ns, traced=not plain)
        if name in stacking.RUNNING:
            self.shell.compile.flags |= program.flags  # a `__future__` import holds from here on
        return options, program

    def _program(self, code: text.CellText, local_ns: Scope, traced: bool = True) -> Program:
        __tracebackhide__ = True
        namespace = self.shell.user_global_ns
        local = {} if local_ns is None or local_ns is namespace else local_ns
        return from_cell(code, namespace, local, traced=traced)

    def _locate(self, name: str, line: str, cell: str | None, code: str) -> text.CellText:
        """Return a magic's code, with the line numbers that it has in the editor."""
        if cell is None:
            return text.of_line_magic(self._typed, name, line, code, _calling_line())
        return text.of_cell_magic(self._typed, f"%%{name} {line}", cell)

    def _preview(self, options: argparse.Namespace, cell: str | None) -> Any:
        """Show `%%kernels` as it goes, if its result is what the cell is going to display."""
        is_whole_cell = options.magic == "kernels" and self._typed.lstrip().startswith("%%kernels")
        if cell is None or not is_whole_cell or options.text or stacking.is_silenced(cell):
            return contextlib.nullcontext()
        from kernelext.views.trace.preview import previewed

        return previewed()

    def _keywords(self, options: argparse.Namespace) -> dict[str, Any]:
        """Return the flags as the keywords that the magic's Python function takes."""
        return {key: value for key, value in vars(options).items() if key not in ("o", "magic")}

    def _bind(self, options: argparse.Namespace, result: Any) -> Any:
        """Bind the result to the name after `-o`, add it to the history, and return it."""
        if options.o is not None:
            self.shell.user_ns[options.o] = result
        return result if options.magic in _UNRECORDED else history.record(result, options.magic)


def _calling_line() -> int:
    """Return the number of the line that called the running line magic."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "run_line_magic":
        frame = frame.f_back
    return frame.f_back.f_lineno if frame.f_back else 1
