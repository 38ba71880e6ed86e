"""This module defines `%dashboard`."""

from typing import Any

from IPython.core import magic_arguments as arguments
from IPython.core.magic import line_magic, magics_class, output_can_be_silenced

from kernelext.magics.base import BIND, TEXT, Base
from kernelext.support.interrupts import interrupted_safely


@magics_class
class DashboardMagics(Base):
    @line_magic
    @output_can_be_silenced
    @arguments.magic_arguments()
    @BIND
    @TEXT
    @interrupted_safely
    def dashboard(self, line: str) -> Any:
        """Show the devices' memory and each cell's results. Open any result, or compare two.

        It updates as results come, and keeps the last 100, at most 20 of them from one cell.

        Examples::

            %dashboard

            %dashboard -o board --text
        """
        from kernelext.features.dashboard.board import Dashboard

        options, _ = self._flags("dashboard", line.rstrip("; "), has_code=False)
        return self._bind(options, Dashboard(options.text))
