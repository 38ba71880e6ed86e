"""Counts each operation's FLOPs and bytes, and finds what a performance engineer would raise.

A product is 2mnk, other floating-point arithmetic is one for each element, and moving, comparing
or selecting values is free. None stands for an operation whose count isn't known.
"""
