"""These modules show a `Trace` as the explorer widget, as static HTML and as text."""
