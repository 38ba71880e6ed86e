"""This module defines `%devices` and `%dashboard`, which describe the notebook itself."""

from typing import Any

from IPython.core.magic import line_magic, magics_class

from kernelext.magics.base import ON, Base, takes_no_code
from kernelext.views.ticker import progress_line


@magics_class
class DashboardMagics(Base):
    @line_magic
    @takes_no_code(ON)
    def devices(self, line: str) -> Any:
        """List the devices that JAX and PyTorch can run on here, without starting either.

        Example::

            %devices
        """
        from kernelext.features.devices import survey

        options, _ = self._flags("devices", line.rstrip("; "), has_code=False)
        with progress_line():
            result = survey(options.text, options.on)
        return self._bind(options, result)

    @line_magic
    @takes_no_code()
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
