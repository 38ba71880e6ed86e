"""These modules build `%op`'s pages for JAX primitives."""
