"""These modules show a `Refs` as text, static HTML and a timeline widget."""
