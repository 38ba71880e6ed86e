"""These modules show the `Dashboard` as text, static HTML and a widget."""
