"""This module holds the slot through which results reach their views, which they may not import.

`kernelext/__init__.py` fills it. It is outside `model/` so that filling it doesn't import NumPy.
"""

from collections.abc import Callable
from typing import Any

views: Callable[[], Any]  # imports and returns the module `views/registry.py`
