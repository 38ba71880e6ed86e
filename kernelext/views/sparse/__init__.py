"""A sparse layout as a widget, a figure, static HTML and text."""
