"""These modules turn a cell's text into a Program, find what it reaches, and restore that."""
