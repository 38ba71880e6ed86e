"""Triton has no macOS build, and one notebook needs it."""

import importlib.util

collect_ignore = [] if importlib.util.find_spec("triton") else ["02_any_device.ipynb"]
