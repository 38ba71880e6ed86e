"""These modules show a sparse `Layout` as text, static HTML, a plot and a widget."""
