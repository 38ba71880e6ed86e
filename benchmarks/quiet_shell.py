"""This module gives a benchmark an IPython shell whose cells print nothing."""

import contextlib
import io
import os

from IPython.core.interactiveshell import InteractiveShell

os.environ["KERNELEXT_KEEP_LOWERED"] = "0"  # or a second run would lower nothing
shell = InteractiveShell.instance()


def run(cell):
    with contextlib.redirect_stdout(io.StringIO()):
        outcome = shell.run_cell(cell)
    outcome.raise_error()
    return outcome.result
