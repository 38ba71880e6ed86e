"""These modules show a `Bench` as text, static HTML and plots."""
