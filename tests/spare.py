"""This module gives a test a helper process of its own to damage."""

import contextlib
from unittest import mock

from kernelext.worker import Worker, helper


@contextlib.contextmanager
def spare_helper():
    """Send this block's requests to a new process, with no results cached, and end it afterwards.

    The shared process waits meanwhile, since starting it again would take seconds.
    """
    with mock.patch.dict(vars(helper), vars(Worker(helper._environment))):
        try:
            yield
        finally:
            helper.stop()
