"""Sparse arrays, read from their buffers alone: the pattern, the storage and what is wrong."""
