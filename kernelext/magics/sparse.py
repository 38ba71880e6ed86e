"""The magic that shows a sparse array."""

import re
from typing import Any

from IPython.core import magic_arguments as arguments
from IPython.core.magic import line_magic, magics_class

from kernelext.errors import UsageError
from kernelext.magics.base import BIND, TEXT, Base, Scope, takes_code


@magics_class
class SparseMagics(Base):
    @line_magic
    @takes_code(
        arguments.argument(
            "--formats", action="store_true", help="Compare the bytes of other formats."
        ),
        BIND,
        TEXT,
    )
    def sparse(self, line: str, local_ns: Scope = None) -> Any:
        """Show a sparse array's pattern and the buffers behind it, and validate them.

        It takes JAX's, PyTorch's and SciPy's formats, a dense array, or a file. It changes nothing.

        Examples::

            %sparse --formats weight.to_sparse_csr()

            %sparse data/bus.mtx.gz
        """
        __tracebackhide__ = True
        from kernelext import views
        from kernelext.layouts import expression, readers
        from kernelext.layouts.layout import Layout

        options, code = self._flags("sparse", line, has_code=True)
        if not code:
            raise UsageError("%sparse needs an array or a file's path: %sparse weights")
        if late := re.search(r"\s(--formats|--text|-o \w+)$", code):
            raise UsageError(f"Flags come first: %sparse {late[1]} {code[: late.start()]}")
        with views.progress_line():
            if path := expression.bare_path(code, {*self.shell.user_ns, *(local_ns or ())}):
                storage = readers.read(path)
            else:
                storage = expression.evaluate(self._read("sparse", line, None, local_ns)[1])
        return self._bind(options, Layout(storage, code, options.formats, options.text))
