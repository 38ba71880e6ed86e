"""These modules show results as text, static HTML and widgets. Start at `registry.py`."""
