"""This module gives a test a helper process of its own to damage, or the shared one to patch."""

import contextlib
import math
from unittest import mock

from kernelext.support.caches import Recent
from kernelext.worker import Worker, client, helper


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


@contextlib.contextmanager
def same_helper():
    """Keep the shared process for the whole block, however it grows, with no results cached."""
    with (
        mock.patch.object(client, "REVIEW_SECONDS", math.inf),
        mock.patch.object(helper, "_results", Recent(128)),
    ):
        helper.call("os:getpid")
        yield
