"""From a cell's text to a Program: a function, what it reaches, and its source."""
