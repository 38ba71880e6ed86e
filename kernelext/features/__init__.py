"""Each module or folder here does the work of one magic, and is named after it."""
