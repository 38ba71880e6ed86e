"""This module defines `%op`, and the Tab completion of an operator's name."""

import re
from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher
from IPython.core.magic import line_magic, magics_class

from kernelext.magics.base import BIND, TEXT, Base, Scope, takes_code
from kernelext.support.errors import UsageError
from kernelext.views.ticker import progress_line

_TYPING_A_NAME = re.compile(r"(?:^|=)\s*%op\s+(?:(?:--text|-o\s+\w+|--)\s+)*(\w[\w.:-]*|)$")


@magics_class
class OperatorMagics(Base):
    @line_magic
    @takes_code(BIND, TEXT)
    def op(self, line: str, local_ns: Scope = None) -> Any:
        """Show what a JAX primitive or a PyTorch operator is, and what a call of it turns into.

        Give it a name, or a call of your own, which leaves your variables as they were. With no
        argument, it lists every name.

        Examples::

            %op dot_general

            %op aten._softmax

            %op lax.cumsum(x, axis=0)
        """
        __tracebackhide__ = True
        from kernelext.cell.arrays import array_types
        from kernelext.features import op
        from kernelext.features.op import names

        options, code = self._flags("op", line, has_code=True)
        if late := re.search(r"\s(--text|-o \w+)$", code):
            raise UsageError(f"Flags come first: %op {late[1]} {code[: late.start()]}")
        name = code.partition("#")[0].strip("; \t").strip("'\"")
        variables = {**self.shell.user_ns, **(local_ns or {})}
        root = variables.get(name.partition(".")[0]) if "." in name else None
        with progress_line():
            if not name:
                result = op.op()
            elif names.NAME.fullmatch(name) and not isinstance(root, (*array_types().values(),)):
                result = names.page(name, variables)
            else:
                result = op.of_call(self._read("op", line, None, local_ns)[1])
        result.as_text = options.text
        return self._bind(options, result)


@context_matcher(identifier="kernelext.operator_matcher", priority=100)
def complete_operator(context: Any) -> dict[str, Any]:
    if not (match := _TYPING_A_NAME.search(context.text_until_cursor)):
        return {"completions": []}
    from kernelext.features import op

    names = op.catalogue.completions(match[1], op.notebook())
    return {
        "completions": [SimpleCompletion(name, type="operator") for name in names],
        "matched_fragment": match[1],
        "suppress": bool(names),
        "ordered": True,
    }
