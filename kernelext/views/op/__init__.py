"""These modules show an `Op` or the `Index` of operators as text, static HTML and a widget."""
