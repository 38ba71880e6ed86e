"""These modules hold `Layout`, the result of `%sparse`, and the buffers behind it."""
