"""These modules show a `Diff` as text, static HTML and a widget."""
