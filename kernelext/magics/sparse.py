"""This module defines `%sparse`."""

import re
from typing import Any

from IPython.core.magic import line_magic, magics_class
from IPython.core.magic_arguments import argument

from kernelext.magics.base import BIND, TEXT, Base, Scope, takes_code
from kernelext.support.errors import UsageError
from kernelext.views.ticker import progress_line

_LAST_FLAGS = re.compile(r"(\s+(--formats|--bench|--text|-o \w+))+$")


@magics_class
class SparseMagics(Base):
    @line_magic
    @takes_code(
        argument("--formats", action="store_true", help="Compare the bytes of other formats."),
        argument(
            "--bench",
            action="store_true",
            help="Time products and conversion in each format, within about 5 seconds.",
        ),
        BIND,
        TEXT,
    )
    def sparse(self, line: str, local_ns: Scope = None) -> Any:
        """Show a sparse array's pattern and the buffers behind it, and validate them.

        It takes JAX's, PyTorch's and SciPy's formats, a dense array, or a file, and modifies none.

        Examples::

            %sparse --formats weight.to_sparse_csr()

            %sparse A --bench

            %sparse data/bus.mtx.gz
        """
        __tracebackhide__ = True
        from kernelext.features import sparse
        from kernelext.features.sparse import expression
        from kernelext.model.sparse.layout import Layout

        options, code = self._flags("sparse", line, has_code=True)
        if not code:
            raise UsageError("%sparse needs an array or a file's path: %sparse weights")
        # Flags may also follow the array, except after `--` or in a comment, where they are Python.
        late = None if re.search(r"(^|\s)--\s|#[^'\"]*$", line) else _LAST_FLAGS.search(code)
        if late:
            code = code[: late.start()]
            early = line.strip().removesuffix(code + late[0])
            options = self._flags("sparse", early + late[0], has_code=False)[0]

        def read(array: Any, copy: bool = False) -> Layout:
            return sparse.read(array, code, options.formats, options.text, options.bench, copy)

        with progress_line():
            if path := expression.bare_path(code, {*self.shell.user_ns, *(local_ns or ())}):
                layout = read(path)
            else:
                program = self._program(self._locate("sparse", line, None, code), local_ns)
                layout = expression.evaluate(program, read)
        return self._bind(options, layout)
